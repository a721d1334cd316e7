/* Linear. For each stretch of the depth, a tile's rows of x are packed once, and then
 * multiplied by one *strip* of the weight after another. A strip stays in L2. */
#include "backend_cpu/products/job.h"

enum {
    DEPTH = 4 * NF_CPU_CHAIN,
    STRIP_FLOATS = 128 * 1024, /* half of an L2 of 1 MiB */
    WIDEST_STRIP = 1024,
    /* Packing takes about 3% of the time of a tile this large. */
    TILE_ROWS = 1026,
    TILE_COLUMNS = 1024,
    FINISHED_ROWS = 60, /* go through the epilogue together, straight after their last terms */
    /* Up to here, reading the weight again from cache is faster than transposing it. */
    FEW_ROWS = 12,
    FEW_COLUMNS = 6,  /* more fill enough of a vector */
    SHORTEST_DOT = 64 /* shorter ones spend their time adding up lanes */
};

/* Rows a line longer than they need be don't compete for the same sets of the cache. */
static int64_t left_pitch(const nf_cpu_linear_plan *plan)
{
    return pad_to(plan->depth, LINE_FLOATS) + LINE_FLOATS;
}

static int64_t fold_depth(const nf_cpu_linear_plan *plan)
{
    return plan->few_rows ? plan->depth : NF_CPU_CHAIN * NF_CPU_CHAINS;
}

/* Cuts the longer side of a tile until the threads have about equal shares. */
static void cut_tiles(nf_cpu_product_job *job)
{
    const int64_t threads = job->base.plan.threads;
    const int64_t unit = max_i64(job->kernels->panel_columns, LINE_FLOATS);
    nf_cpu_linear_plan *plan = &job->linear;
    int64_t down = divide_up(plan->m, TILE_ROWS), across = divide_up(plan->n, TILE_COLUMNS);
    for (;;) {
        plan->rows = divide_up(plan->m, down);
        plan->columns = pad_to(divide_up(plan->n, across), unit);
        job->tiles = divide_up(plan->m, plan->rows) * divide_up(plan->n, plan->columns);
        const bool narrows = plan->columns > unit, shortens = plan->rows > FEW_ROWS;
        if (pad_to(job->tiles, threads) - job->tiles <= job->tiles / 16 || !(narrows || shortens))
            return;
        if (narrows && (plan->columns >= plan->rows || !shortens))
            across++;
        else
            down++;
    }
}

static bool has_pairs(const nf_factor *factor)
{
    return factor->dtype == NF_BF16 && factor->stride[1] == 1 && factor->stride[0] % 2 == 0;
}

static bool multiplies_pairs(const nf_cpu_product_job *job)
{
    const nf_product *product = job->product;
    return job->has_fast_pairs && job->kernels->multiply_pairs && product->linear.k % 2 == 0 &&
           has_pairs(&product->x) && has_pairs(&product->weight);
}

static void orient(nf_cpu_product_job *job)
{
    const nf_product *product = job->product;
    const nf_linear_shape *shape = &product->linear;
    nf_cpu_linear_plan *plan = &job->linear;
    plan->transposed = shape->n <= FEW_COLUMNS && shape->m > FEW_ROWS && !job->blas;
    plan->m = plan->transposed ? shape->n : shape->m;
    plan->n = plan->transposed ? shape->m : shape->n;
    plan->x = plan->transposed ? product->weight : product->x;
    plan->weight = plan->transposed ? product->x : product->weight;
}

void nf_cpu_plan_linear(nf_cpu_product_job *job)
{
    const nf_linear_shape *shape = &job->product->linear;
    const int64_t panel = job->kernels->panel_columns;
    nf_cpu_linear_plan *plan = &job->linear;
    orient(job);
    const int64_t *stride = plan->weight.stride;
    const bool dense = stride[1] == 1 ? shape->k >= SHORTEST_DOT || plan->m == 1 : stride[0] == 1;
    const int64_t unpacked_depth = stride[1] == 1 ? NF_CPU_DOT_DEPTH : NF_CPU_LINES_DEPTH;
    plan->few_rows = plan->m <= FEW_ROWS && dense;
    plan->pairs = !plan->few_rows && multiplies_pairs(job);
    plan->k = plan->pairs ? shape->k / 2 : shape->k;
    plan->depth = min_i64(plan->k, plan->few_rows ? unpacked_depth : DEPTH);
    cut_tiles(job);
    const int64_t widest = min_i64(STRIP_FLOATS / plan->depth / panel * panel, WIDEST_STRIP);
    plan->strip = plan->few_rows ? plan->columns : pad_to(even_part(plan->columns, widest), panel);
    if (job->blas) {
        plan->strip = plan->columns + LINE_FLOATS;
    } else {
        job->floats[NF_CPU_LEFT] = plan->rows * left_pitch(plan);
        job->floats[NF_CPU_RIGHT] = plan->few_rows ? 0 : plan->depth * plan->strip;
    }
    job->floats[NF_CPU_ROWS] = plan->rows * (int64_t)(sizeof(nf_cpu_row) / sizeof(float));
    job->floats[NF_CPU_SUMS] = plan->rows * pad_to(plan->columns, plan->strip);
    job->floats[NF_CPU_TOTALS] = plan->k > fold_depth(plan) ? job->floats[NF_CPU_SUMS] : 0;
}

/* A range of each axis of the product. */
typedef struct part {
    int64_t row, rows, column, columns, at, depth;
} part;

/* The factor as the plan counts it. */
static nf_factor factor_of(const nf_cpu_product_job *job, const nf_factor *factor)
{
    nf_factor counted = *factor;
    if (job->linear.pairs) {
        counted.dtype = NF_F32;
        counted.stride[0] /= 2;
    }
    return counted;
}

static nf_cpu_matrix part_of_x(const nf_factor *x, part p)
{
    const char *data = factor_at(x, p.row * x->stride[0] + p.at * x->stride[1]);
    return (nf_cpu_matrix){data, x->dtype, p.rows, p.depth, x->stride[0], x->stride[1]};
}

static nf_cpu_matrix part_of_weight(const nf_factor *w, part p)
{
    const char *data = factor_at(w, p.column * w->stride[0] + p.at * w->stride[1]);
    return (nf_cpu_matrix){data, w->dtype, p.depth, p.columns, w->stride[1], w->stride[0]};
}

static void pack_strip(const nf_cpu_worker *worker, const nf_factor *weight, bool pairs, part strip)
{
    const int64_t width = worker->kernels->panel_columns;
    for (int64_t done = 0; done < strip.columns; done += width) {
        part panel = strip;
        panel.column += done;
        panel.columns = min_i64(width, strip.columns - done);
        const nf_cpu_matrix from = part_of_weight(weight, panel);
        if (pairs && panel.columns < width) /* or what was there might pass for tiny values */
            memset(worker->right + done * strip.depth, 0, strip.depth * width * sizeof(float));
        worker->kernels->pack(&from, worker->right + done * strip.depth, width);
    }
}

/* In these, the sums of `p` are [rows][strip], from `first` on. */

static void fold_if_due(const nf_cpu_product_job *job, const nf_cpu_worker *worker, part p,
                        int64_t first)
{
    const int64_t period = fold_depth(&job->linear);
    if (p.at > 0 && p.at % period == 0)
        nf_cpu_fold_sums(worker, first, p.rows * job->linear.strip, p.at == period);
}

static void finish_if_done(const nf_cpu_product_job *job, nf_cpu_worker *worker, part p,
                           int64_t first)
{
    const int64_t strip = job->linear.strip;
    if (p.at + p.depth < job->linear.k)
        return;
    if (p.at >= fold_depth(&job->linear))
        worker->kernels->unfold(worker->sums + first, worker->totals + first, p.rows * strip);
    nf_cpu_box box = {NF_GEOMETRY_ROWS, .size = {1, 1, 1}};
    int64_t stride[NF_PASS_AXES] = {0};
    const int down = job->linear.transposed ? NF_R1 : NF_R0, across = NF_R0 + NF_R1 - down;
    box.start[down] = p.row;
    box.size[down] = p.rows;
    stride[down] = strip;
    box.start[across] = p.column;
    box.size[across] = p.columns;
    stride[across] = 1;
    nf_cpu_finish_box(worker, &box, worker->sums + first, stride);
}

static bool has_tiny_rows(const nf_cpu_worker *worker, const nf_cpu_linear_plan *plan, part tile)
{
    for (int64_t row = 0; row < tile.rows; row++) {
        if (worker->kernels->has_tiny_halves(worker->left + row * left_pitch(plan), tile.depth))
            return true;
    }
    return false;
}

/* For a strip that has been packed. */
static nf_cpu_multiplier *multiplier_of(const nf_cpu_worker *worker, bool pairs, part strip)
{
    const nf_cpu_product_kernels *kernels = worker->kernels;
    if (!pairs)
        return kernels->multiply;
    const int64_t count = strip.depth * pad_to(strip.columns, kernels->panel_columns);
    const bool tiny = worker->left_is_tiny || kernels->has_tiny_halves(worker->right, count);
    return tiny ? kernels->multiply_tiny_pairs : kernels->multiply_pairs;
}

static void run_strip(const nf_cpu_product_job *job, nf_cpu_worker *worker, part p, int64_t first)
{
    const nf_cpu_linear_plan *plan = &job->linear;
    const nf_factor factor = factor_of(job, &job->linear.weight);
    const nf_cpu_matrix weight = part_of_weight(&factor, p);
    if (!plan->few_rows)
        pack_strip(worker, &factor, plan->pairs, p);
    nf_cpu_multiplier *multiply = multiplier_of(worker, plan->pairs, p);
    for (int64_t done = 0; done < p.rows; done += FINISHED_ROWS) {
        part band = p;
        band.row += done;
        band.rows = min_i64(FINISHED_ROWS, p.rows - done);
        const nf_cpu_block block = {.left = worker->left,
                                    .right = worker->right,
                                    .sums = worker->sums + first,
                                    .rows = worker->rows + done,
                                    .row_count = band.rows,
                                    .columns = p.columns,
                                    .depth = p.depth,
                                    .overwrites = p.at == 0};
        fold_if_due(job, worker, band, first + done * plan->strip);
        if (plan->few_rows)
            worker->kernels->multiply_unpacked(&block, &weight);
        else
            multiply(&block);
        finish_if_done(job, worker, band, first + done * plan->strip);
    }
}

static void run_tile(const nf_cpu_product_job *job, nf_cpu_worker *worker, part tile)
{
    const nf_cpu_linear_plan *plan = &job->linear;
    const nf_factor factor = factor_of(job, &job->linear.x);
    const int64_t k = plan->k;
    for (tile.at = 0; tile.at < k; tile.at += tile.depth) {
        tile.depth = min_i64(plan->depth, k - tile.at);
        const nf_cpu_matrix x = part_of_x(&factor, tile);
        worker->kernels->pack(&x, worker->left, left_pitch(plan));
        worker->left_is_tiny = plan->pairs && has_tiny_rows(worker, plan, tile);
        for (int64_t done = 0; done < tile.columns; done += plan->strip) {
            part strip = tile;
            strip.column += done;
            strip.columns = min_i64(plan->strip, tile.columns - done);
            run_strip(job, worker, strip, done * plan->rows);
        }
    }
}

/* Given the whole depth, OpenBLAS adds several hundred terms in sequence and misses the bound. */
static void run_tile_in_blas(const nf_cpu_product_job *job, nf_cpu_worker *worker, part tile)
{
    const int64_t k = job->product->linear.k, strip = job->linear.strip;
    memset(worker->sums, 0, (size_t)(tile.rows * strip) * sizeof(float));
    for (tile.at = 0; tile.at < k; tile.at += tile.depth) {
        tile.depth = min_i64(NF_CPU_CHAIN, k - tile.at);
        const nf_cpu_matrix x = part_of_x(&job->linear.x, tile);
        const nf_cpu_matrix weight = part_of_weight(&job->linear.weight, tile);
        fold_if_due(job, worker, tile, 0);
        nf_cpu_blas_multiply(&x, &weight, worker->sums, strip);
        finish_if_done(job, worker, tile, 0);
    }
}

void nf_cpu_run_linear_tiles(const nf_cpu_job *base, nf_cpu_workspace *workspace, int64_t begin,
                             int64_t end)
{
    const nf_cpu_product_job *job = (const nf_cpu_product_job *)base;
    const nf_cpu_linear_plan *plan = &job->linear;
    const int64_t across = divide_up(plan->n, plan->columns);
    nf_cpu_worker worker;
    nf_cpu_open_worker(&worker, job, workspace);
    for (int64_t row = 0; row < plan->rows; row++)
        worker.rows[row] =
            (nf_cpu_row){(int32_t)(row * left_pitch(plan)), (int32_t)(row * plan->strip)};
    for (int64_t i = begin; i < end; i++) {
        part tile = {.row = i / across * plan->rows, .column = i % across * plan->columns};
        tile.rows = min_i64(plan->rows, plan->m - tile.row);
        tile.columns = min_i64(plan->columns, plan->n - tile.column);
        (job->blas ? run_tile_in_blas : run_tile)(job, &worker, tile);
    }
}
