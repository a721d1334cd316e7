/* ConvTranspose2d. Each tap is a matrix product whose rows are the input pixels that it carries
 * into the tile. So nothing is multiplied by the zeros of a stride, or by pixels beyond the edge.
 */
#include "backend_cpu/products/job.h"

typedef struct range {
    int64_t begin, count;
} range;

typedef struct tile {
    int64_t slice;
    range images, pixels[2], lanes;
} tile;

/* The terms that are packed at a time, and the input pixels that they bring to the tile. */
typedef struct stage {
    range channels, taps[2], pixels[2];
} stage;

static range part_of(int64_t size, int64_t begin, int64_t count)
{
    return (range){begin, min_i64(count, size - begin)};
}

/* Packing -------------------------------------------------------------------------------------- */

/* The first input pixel that `tap` carries to output pixel `output` or beyond. */
static int64_t first_input(const nf_convolution_shape *shape, int axis, int64_t tap, int64_t output)
{
    const int64_t distance = output + shape->padding[axis] - tap * shape->dilation[axis];
    if (distance <= 0)
        return 0;
    return min_i64(shape->in_size[axis], (distance - 1) / shape->stride[axis] + 1);
}

static range inputs_of(const nf_convolution_shape *shape, int axis, range taps, range outputs)
{
    const int64_t begin = first_input(shape, axis, taps.begin + taps.count - 1, outputs.begin);
    const int64_t end = first_input(shape, axis, taps.begin, outputs.begin + outputs.count);
    return (range){begin, end - begin};
}

/* Packs `lines` matrices like `m`, `line_stride` elements apart, one below the other. */
static void pack_lines(const nf_cpu_worker *worker, nf_cpu_matrix m, int64_t lines,
                       int64_t line_stride, float *to, int64_t pitch)
{
    if (m.rows == 1)
        m.row_stride = line_stride;
    if (line_stride == m.rows * m.row_stride) {
        m.rows *= lines;
        lines = 1;
    }
    for (int64_t line = 0; line < lines; line++) {
        nf_cpu_matrix next = m;
        next.data += line * line_stride * element_bytes(m.dtype);
        worker->kernels->pack(&next, to + line * m.rows * pitch, pitch);
    }
}

static int64_t first_input_channel(const nf_cpu_product_job *job, const tile *t, const stage *s)
{
    const int64_t group = job->convolution.lanes_are_groups ? t->lanes.begin : t->slice;
    return group * job->product->convolution.in_channels + s->channels.begin;
}

/* To [image][row][pixel][channel]. */
static void pack_input(const nf_cpu_product_job *job, const nf_cpu_worker *worker, const tile *t,
                       const stage *s)
{
    const nf_factor *x = &job->product->x;
    const int64_t first = first_input_channel(job, t, s) * x->stride[1] +
                          s->pixels[0].begin * x->stride[2] + s->pixels[1].begin * x->stride[3];
    const int64_t pitch = job->convolution.left_pitch,
                  image = s->pixels[0].count * s->pixels[1].count * pitch;
    nf_cpu_matrix m = {NULL,         x->dtype,    s->pixels[1].count, s->channels.count,
                       x->stride[3], x->stride[1]};
    if (job->convolution.lanes_are_groups) {
        m.columns = t->lanes.count;
        m.column_stride *= job->product->convolution.in_channels;
    }
    for (int64_t i = 0; i < t->images.count; i++) {
        m.data = factor_at(x, first + (t->images.begin + i) * x->stride[0]);
        pack_lines(worker, m, s->pixels[0].count, x->stride[2], worker->left + i * image, pitch);
    }
}

/* To [tap][panel][input channel][lane]. */
static void pack_weight(const nf_cpu_product_job *job, const nf_cpu_worker *worker, const tile *t,
                        const stage *s)
{
    const nf_factor *w = &job->product->weight;
    const bool groups = job->convolution.lanes_are_groups;
    const int64_t first = first_input_channel(job, t, s) * w->stride[0] +
                          (groups ? t->slice : t->lanes.begin) * w->stride[1] +
                          s->taps[0].begin * w->stride[2] + s->taps[1].begin * w->stride[3];
    const int64_t width = job->kernels->panel_columns;
    nf_cpu_matrix m = {NULL, w->dtype, s->taps[1].count, 0, w->stride[3], w->stride[1]};
    if (groups)
        m.column_stride = job->product->convolution.in_channels * w->stride[0];
    for (int64_t i = 0; i < s->channels.count; i++) {
        for (int64_t lane = 0; lane < t->lanes.count; lane += width) {
            m.data = factor_at(w, first + i * w->stride[0] + lane * m.column_stride);
            m.columns = min_i64(width, t->lanes.count - lane);
            pack_lines(worker, m, s->taps[0].count, w->stride[2],
                       worker->right + lane * s->channels.count + i * width,
                       job->convolution.tap_pitch);
        }
    }
}

/* Running -------------------------------------------------------------------------------------- */

/* Lists the staged pixels that a tap carries into the tile, and where they land. */
static int64_t list_rows(const nf_cpu_product_job *job, const tile *t, const stage *s,
                         const int64_t tap[2], nf_cpu_row *rows)
{
    const nf_convolution_shape *shape = &job->product->convolution;
    int64_t count[2], from[2], to[2], step[2], listed = 0;
    for (int axis = 0; axis < 2; axis++) {
        const range in = inputs_of(shape, axis, (range){tap[axis], 1}, t->pixels[axis]);
        if (in.count == 0)
            return 0;
        count[axis] = in.count;
        step[axis] = shape->stride[axis];
        from[axis] = in.begin - s->pixels[axis].begin;
        to[axis] = in.begin * step[axis] - shape->padding[axis] +
                   tap[axis] * shape->dilation[axis] - t->pixels[axis].begin;
    }
    const int64_t pitch = job->convolution.left_pitch, columns = job->convolution.columns;
    for (int64_t image = 0; image < t->images.count; image++) {
        for (int64_t y = 0; y < count[0]; y++) {
            const int64_t in =
                (image * s->pixels[0].count + from[0] + y) * s->pixels[1].count + from[1];
            const int64_t out =
                (image * t->pixels[0].count + to[0] + y * step[0]) * t->pixels[1].count + to[1];
            for (int64_t x = 0; x < count[1]; x++)
                rows[listed++] = (nf_cpu_row){(int32_t)((in + x) * pitch),
                                              (int32_t)((out + x * step[1]) * columns)};
        }
    }
    return listed;
}

static int64_t pixels_in(const tile *t)
{
    return t->images.count * t->pixels[0].count * t->pixels[1].count;
}

static void add_taps(const nf_cpu_product_job *job, const nf_cpu_worker *worker, const tile *t,
                     const stage *s)
{
    nf_cpu_block block = {.left = worker->left,
                          .sums = worker->sums,
                          .rows = worker->rows,
                          .columns = t->lanes.count,
                          .depth = s->channels.count};
    for (int64_t i = 0; i < s->taps[0].count * s->taps[1].count; i++) {
        const int64_t tap[] = {s->taps[0].begin + i / s->taps[1].count,
                               s->taps[1].begin + i % s->taps[1].count};
        block.right = worker->right + i * job->convolution.tap_pitch;
        block.row_count = list_rows(job, t, s, tap, worker->rows);
        if (job->convolution.lanes_are_groups)
            worker->kernels->multiply_lanes(&block);
        else
            worker->kernels->multiply(&block);
    }
}

static int64_t count_stages(const nf_cpu_product_job *job)
{
    const nf_convolution_shape *shape = &job->product->convolution;
    const nf_cpu_convolution_plan *plan = &job->convolution;
    return divide_up(shape->in_channels, plan->depth) * divide_up(shape->taps[0], plan->taps[0]) *
           divide_up(shape->taps[1], plan->taps[1]);
}

/* Takes the last digit off `*index`, and gives the part of `size` that it stands for. */
static range take_part(int64_t *index, int64_t size, int64_t part)
{
    const int64_t parts = divide_up(size, part), digit = *index % parts;
    *index /= parts;
    return part_of(size, digit * part, part);
}

static stage find_stage(const nf_cpu_product_job *job, const tile *t, int64_t index)
{
    const nf_convolution_shape *shape = &job->product->convolution;
    stage s;
    for (int axis = 1; axis >= 0; axis--) {
        s.taps[axis] = take_part(&index, shape->taps[axis], job->convolution.taps[axis]);
        s.pixels[axis] = inputs_of(shape, axis, s.taps[axis], t->pixels[axis]);
    }
    s.channels = take_part(&index, shape->in_channels, job->convolution.depth);
    return s;
}

/* `*packed` names the part of the weight that the worker has packed, which often stays the same. */
static void sum_tile(const nf_cpu_product_job *job, const nf_cpu_worker *worker, const tile *t,
                     int64_t packed[3])
{
    const nf_cpu_convolution_plan *plan = &job->convolution;
    const int64_t count = pixels_in(t) * plan->columns, stages = count_stages(job);
    const int64_t period = plan->fold_stages;
    memset(worker->sums, 0, (size_t)count * sizeof(float));
    for (int64_t i = 0; i < stages; i++) {
        if (i > 0 && i % period == 0)
            nf_cpu_fold_sums(worker, 0, count, i == period);
        const stage s = find_stage(job, t, i);
        if (s.pixels[0].count == 0 || s.pixels[1].count == 0)
            continue;
        const int64_t wanted[] = {t->slice, t->lanes.begin, i};
        if (memcmp(packed, wanted, sizeof wanted) != 0)
            pack_weight(job, worker, t, &s);
        memcpy(packed, wanted, sizeof wanted);
        pack_input(job, worker, t, &s);
        add_taps(job, worker, t, &s);
    }
    if (stages > period)
        worker->kernels->unfold(worker->sums, worker->totals, count);
}

/* The epilogue --------------------------------------------------------------------------------- */

/* The axes of the worker's epilogue, which visits the output in its order in memory. */
typedef struct axes {
    enum nf_pass_axis slice, image, lane, row, pixel;
} axes;

static axes axes_of(const nf_cpu_convolution_plan *plan)
{
    return plan->channels_last ? (axes){NF_K0, NF_K1, NF_R1, NF_K2, NF_R0}
                               : (axes){NF_K0, NF_K1, NF_K2, NF_R0, NF_R1};
}

static void arrange_view(const nf_cpu_product_job *job, nf_view *view)
{
    const nf_view old = *view;
    const axes a = axes_of(&job->convolution);
    const int64_t channel = old.stride[NF_K2];
    const int64_t group = channel * job->product->convolution.out_channels;
    view->stride[a.slice] = job->convolution.lanes_are_groups ? channel : group;
    view->stride[a.lane] = job->convolution.lanes_are_groups ? group : channel;
    view->stride[a.row] = old.stride[NF_R0];
    view->stride[a.pixel] = old.stride[NF_R1];
}

static void set_range(nf_cpu_box *box, enum nf_pass_axis axis, range r)
{
    box->start[axis] = r.begin;
    box->size[axis] = r.count;
}

/* `sums` holds some lanes of each of the tile's pixels. */
static void finish_lanes(const nf_cpu_product_job *job, nf_cpu_worker *worker, const tile *t,
                         range lanes, float *sums, int64_t lane_stride, int64_t pixel_stride)
{
    const axes a = axes_of(&job->convolution);
    nf_cpu_box box = {.geometry = NF_GEOMETRY_ROWS};
    set_range(&box, a.slice, (range){t->slice, 1});
    set_range(&box, a.image, t->images);
    set_range(&box, a.lane, lanes);
    set_range(&box, a.row, t->pixels[0]);
    set_range(&box, a.pixel, t->pixels[1]);
    int64_t stride[NF_PASS_AXES] = {0};
    stride[a.lane] = lane_stride;
    stride[a.pixel] = pixel_stride;
    stride[a.row] = stride[a.pixel] * t->pixels[1].count;
    stride[a.image] = stride[a.row] * t->pixels[0].count;
    nf_cpu_finish_box(worker, &box, sums, stride);
}

static void finish_tile(const nf_cpu_product_job *job, nf_cpu_worker *worker, const tile *t)
{
    const int64_t columns = job->convolution.columns, pixels = pixels_in(t);
    if (job->convolution.channels_last) {
        finish_lanes(job, worker, t, t->lanes, worker->sums, 1, columns);
        return;
    }
    const int64_t pitch = pad_to(pixels, LINE_FLOATS) + LINE_FLOATS;
    for (int64_t done = 0; done < t->lanes.count; done += LINE_FLOATS) {
        const range lanes = {t->lanes.begin + done, min_i64(LINE_FLOATS, t->lanes.count - done)};
        const nf_cpu_matrix sums = {
            (const char *)(worker->sums + done), NF_F32, lanes.count, pixels, 1, columns};
        worker->kernels->pack(&sums, worker->turned, pitch);
        finish_lanes(job, worker, t, lanes, worker->turned, pitch, 1);
    }
}

void nf_cpu_run_convolution_tiles(const nf_cpu_job *base, nf_cpu_workspace *workspace,
                                  int64_t begin, int64_t end)
{
    const nf_cpu_product_job *job = (const nf_cpu_product_job *)base;
    const nf_convolution_shape *shape = &job->product->convolution;
    const nf_cpu_convolution_plan *plan = &job->convolution;
    nf_cpu_worker worker;
    nf_cpu_open_worker(&worker, job, workspace);
    arrange_view(job, &worker.epilogue.y);
    for (int i = 0; i < worker.epilogue.operand_count; i++)
        arrange_view(job, &worker.epilogue.operands[i]);

    int64_t packed[] = {-1, -1, -1};
    for (int64_t i = begin; i < end; i++) {
        tile t;
        int64_t index = i;
        t.pixels[1] = take_part(&index, shape->out_size[1], plan->size[1]);
        t.pixels[0] = take_part(&index, shape->out_size[0], plan->size[0]);
        t.images = take_part(&index, shape->batch, plan->images);
        t.lanes = take_part(&index, plan->lanes, plan->columns);
        t.slice = index;
        sum_tile(job, &worker, &t, packed);
        finish_tile(job, &worker, &t);
    }
}
