/* Training BatchNorm and SiLU on a batch that is spread over MPI processes, forward and backward.
 * The shares are unequal and the first is empty. Each process checks its results against one call
 * on the whole batch.
 *
 *     mpiexec -n 3 mpi_batch_norm
 *
 * The exchanges go through host memory, which suits every back end. NCCL or a CUDA-aware MPI can
 * take the tensors' memory directly. */
#include "example.h"

#include <mpi.h>

enum { N = 10, C = 6, L = 35, MAX_PROCESSES = 8 };

typedef struct layer {
    nf_tensor x, dy, y, dx, running_mean, running_var, dweight, dbias;
} layer;

static nf_context *ctx;
static nf_stream *stream;
static nf_tensor weight, bias;
static int processes;

static nf_tensor allocate(int rank, const int64_t *shape)
{
    nf_tensor tensor;
    check(nf_tensor_alloc(ctx, NF_F32, rank, shape, &tensor));
    return tensor;
}

static layer make_layer(nf_tensor x, nf_tensor dy)
{
    static const float zeros[C], ones[C] = {1, 1, 1, 1, 1, 1};
    const layer made = {
        .x = x,
        .dy = dy,
        .y = allocate(3, x.shape),
        .dx = allocate(3, x.shape),
        .running_mean = allocate(1, weight.shape),
        .running_var = allocate(1, weight.shape),
        .dweight = allocate(1, weight.shape),
        .dbias = allocate(1, weight.shape),
    };
    check(nf_upload(stream, &made.running_mean, zeros, sizeof zeros));
    check(nf_upload(stream, &made.running_var, ones, sizeof ones));
    return made;
}

static nf_step norm_of(const layer *l)
{
    return nf_batch_norm_training(&l->running_mean, &l->running_var, &weight, &bias, 0.1f, EPS);
}

/* Gathers every process's records, and merges them. */
static void merge_across_processes(const nf_tensor *records)
{
    nf_stats own[C], all[MAX_PROCESSES][C];
    check(nf_download(stream, records, own, sizeof own));
    MPI_Allgather(own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, MPI_COMM_WORLD);

    nf_tensor parts;
    check(nf_tensor_import(stream, all, NF_F32, 3, (int64_t[]){processes, C, 4}, &parts));
    check(nf_run(stream, &parts, (nf_step[]){nf_merge_stats()}, 1, records));
    check(nf_tensor_free(ctx, &parts));
}

static void sum_across_processes(const nf_tensor *tensor)
{
    float values[2 * C];
    const size_t bytes = nf_tensor_bytes(tensor);
    check(nf_download(stream, tensor, values, bytes));
    MPI_Allreduce(MPI_IN_PLACE, values, (int)(bytes / sizeof *values), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
    check(nf_upload(stream, tensor, values, bytes));
}

static void run_share(const layer *l)
{
    const nf_tensor records = allocate(2, (int64_t[]){C, 4});
    const nf_tensor sums = allocate(2, (int64_t[]){C, 2});
    const nf_step steps[] = {nf_use_stats(norm_of(l), &records), nf_silu()};

    check(nf_run(stream, &l->x, (nf_step[]){nf_compute_stats(norm_of(l))}, 1, &records));
    merge_across_processes(&records);
    check(nf_run(stream, &l->x, steps, 2, &l->y));

    const nf_gradient first[] = {nf_grad(&records, &sums), nf_grad(&weight, &l->dweight),
                                 nf_grad(&bias, &l->dbias)};
    check(nf_backward(stream, &l->x, steps, 2, &l->dy, first, COUNT(first)));
    sum_across_processes(&sums);
    const nf_gradient second[] = {nf_grad_given(&records, &sums), nf_grad(&l->x, &l->dx)};
    check(nf_backward(stream, &l->x, steps, 2, &l->dy, second, COUNT(second)));

    /* As for any parameter in data-parallel training. */
    sum_across_processes(&l->dweight);
    sum_across_processes(&l->dbias);
}

static void run_whole(const layer *l)
{
    const nf_step steps[] = {norm_of(l), nf_silu()};
    const nf_gradient gradients[] = {nf_grad(&l->x, &l->dx), nf_grad(&weight, &l->dweight),
                                     nf_grad(&bias, &l->dbias)};
    check(nf_run(stream, &l->x, steps, 2, &l->y));
    check(nf_backward(stream, &l->x, steps, 2, &l->dy, gradients, COUNT(gradients)));
}

/* Process p of P starts at sample N * p * (p - 1) / (P * (P - 1)). */
static nf_tensor share_of(const nf_tensor *batch, int process)
{
    const int pairs = processes * (processes - 1);
    const int start = pairs ? N * process * (process - 1) / pairs : 0;
    const int end = pairs ? N * (process + 1) * process / pairs : N;
    nf_tensor share;
    check(nf_tensor_slice(batch, 0, start, end - start, &share));
    return share;
}

static void expect_same(nf_tensor got, nf_tensor want)
{
    static float host_got[N * C * L], host_want[N * C * L];
    const size_t bytes = nf_tensor_bytes(&want);
    check(nf_download(stream, &got, host_got, bytes));
    check(nf_download(stream, &want, host_want, bytes));
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        expect(host_got[i], host_want[i]);
}

int main(int argc, char **argv)
{
    int process;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &process);
    MPI_Comm_size(MPI_COMM_WORLD, &processes);
    if (processes > MAX_PROCESSES) {
        fprintf(stderr, "use at most %d processes\n", MAX_PROCESSES);
        return EXIT_FAILURE;
    }
    check(nf_context_create(NULL, &ctx));
    stream = nf_default_stream(ctx);

    static float host_x[N][C][L], host_dy[N][C][L], host_weight[C], host_bias[C];
    const nf_tensor x = make_input(stream, (float *)host_x, 3, (int64_t[]){N, C, L});
    const nf_tensor dy = make_input(stream, (float *)host_dy, 3, x.shape);
    weight = make_input(stream, host_weight, 1, (int64_t[]){C});
    bias = make_input(stream, host_bias, 1, weight.shape);

    const layer share = make_layer(share_of(&x, process), share_of(&dy, process));
    const layer whole = make_layer(x, dy);
    run_share(&share);
    run_whole(&whole);

    expect_same(share.y, share_of(&whole.y, process));
    expect_same(share.dx, share_of(&whole.dx, process));
    expect_same(share.dweight, whole.dweight);
    expect_same(share.dbias, whole.dbias);
    expect_same(share.running_mean, whole.running_mean);
    expect_same(share.running_var, whole.running_var);
    printf("process %d, with %d of %d samples, matches the whole batch\n", process,
           (int)share.x.shape[0], N);

    nf_context_destroy(ctx);
    MPI_Finalize();
    return 0;
}
