/* Many threads on one context, each with a stream of its own. `--count N` sets the calls in all. */
#include "harness/trial.h"

#include <inttypes.h>
#include <pthread.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

enum {
    THREADS = 8,
    DEFAULT_CALLS = 8000,
    QUICK_CALLS = 800,
    RARE = 1000, /* one call in so many has the large case, and one a new stream */

    /* malloc keeps some freed blocks for each thread, and a driver has pools of its own. A leak of
     * one byte a call exceeds this in a million calls. */
    ALLOWED_GROWTH_BYTES = 768 << 10
};

/* Each geometry, several passes through scratch, writes in place, products and gradients. */
/* clang-format off */
static const test_case mix[] = {
    {"rows", .x = {SHAPE(3, 96)}, CHAIN(LAYER_NORM(LAST), OP(GELU))},
    {"residual", .x = {SHAPE(2, 130)}, .dtype = NF_BF16,
     CHAIN(WITH(ADD, FULL, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST))},
    {"segments", .x = {SHAPE(3, 4, 25)}, CHAIN(TRAINING_NORM(), OP(RELU))},
    {"grouped_columns", .x = {SHAPE(2, 8, 5, 3), CHANNELS_LAST}, .dtype = NF_F16, CHAIN(GROUP_NORM(2), OP(SILU))},
    {"two_passes", .x = {SHAPE(9, 20)}, CHAIN(OP(SOFTMAX, OVER(AXIS(0))), OP(SUM, OVER(LAST)))},
    {"linear", .x = {SHAPE(5, 24)}, CHAIN(LINEAR(12), GATE(SILU, -1, FIRST))},
    {"backward_rows", .x = {SHAPE(3, 96)}, .backward = true, CHAIN(LAYER_NORM(LAST), OP(GELU))},
    {"backward_segments", .x = {SHAPE(3, 4, 25)}, .backward = true, CHAIN(TRAINING_NORM())},
    /* Last: large enough for a stream's own threads. */
    {"long_rows", .x = {SHAPE(2, 20000)}, CHAIN(RMS_NORM(LAST))},
};
/* clang-format on */

/* A trial, and the memory of each of its tensors after a run that the reference has confirmed. */
typedef struct job {
    trial *trial;
    void *right[2 * MAX_TRIAL_TENSORS];
} job;

typedef struct worker {
    pthread_t thread;
    int index;
    uint64_t state;
    nf_stream *stream;
    job jobs[COUNT(mix)];
    test_case cases[COUNT(mix)];
    void *seen;
} worker;

static struct {
    nf_context *context;
    int64_t calls_each;
    pthread_barrier_t barrier;
} shared;

static bool ok(nf_status status)
{
    if (status != NF_OK)
        report_failure("%s", nf_last_error());
    return status == NF_OK;
}

/* ThreadSanitizer can't follow OpenMP, so quick runs have one thread a stream. */
static void renew_stream(worker *self)
{
    const nf_stream_options options = {.size = sizeof options,
                                       .cpu_threads = target.quick ? 1 : 1 + self->index % 2};
    nf_stream_destroy(self->stream);
    ok(nf_stream_create(shared.context, &options, &self->stream));
}

/* Each thread has other data, so that a mix-up between them shows. */
static void open_jobs(worker *self)
{
    size_t most_bytes = 0;
    for (size_t i = 0; i < COUNT(mix); i++) {
        self->cases[i] = mix[i];
        self->cases[i].seed = ref_random(&self->state);
        trial *t = self->jobs[i].trial = trial_plan(&self->cases[i]);
        t->context = shared.context;
        t->stream = self->stream;
        trial_fill(t);
        trial_predict(t);
        if (!trial_load(t) || !trial_run(t))
            continue;
        for (int k = 0; k < t->buffer_count; k++) {
            const buffer *b = t->buffers[k];
            self->jobs[i].right[k] = ref_alloc((int64_t)b->bytes, 1);
            ok(nf_download(t->stream, &b->memory, self->jobs[i].right[k], b->bytes));
            most_bytes = b->bytes > most_bytes ? b->bytes : most_bytes;
        }
    }
    self->seen = ref_alloc((int64_t)most_bytes, 1);
}

static void repeat_job(worker *self, const job *j, const nf_run_options *options)
{
    const trial *t = j->trial;
    for (int k = 0; k < t->buffer_count; k++) {
        if (t->buffers[k]->is_written)
            ok(buffer_upload(t->buffers[k], t->stream));
    }
    ok(trial_call(t, options));
    for (int k = 0; k < t->buffer_count; k++) {
        const buffer *b = t->buffers[k];
        if (b->is_written && ok(nf_download(t->stream, &b->memory, self->seen, b->bytes)) &&
            memcmp(self->seen, j->right[k], b->bytes) != 0)
            trial_report(t, "the bits differ from those of the first run");
    }
}

static void repeat_with_own_scratch(worker *self, const job *j)
{
    size_t bytes = 0;
    nf_tensor scratch = {0};
    ok(trial_scratch_size(j->trial, &bytes));
    ok(nf_tensor_alloc(shared.context, NF_F32, 1, (int64_t[]){(int64_t)bytes / 4 + 1}, &scratch));
    repeat_job(self, j, &(nf_run_options){sizeof(nf_run_options), &scratch});
    ok(nf_tensor_free(shared.context, &scratch));
}

static void fail_with_own_message(const worker *self, const trial *t)
{
    char cause[32];
    const nf_step step = nf_softmax(nf_axis(-NF_MAX_RANK + self->index % 4));
    snprintf(cause, sizeof cause, "%d", -NF_MAX_RANK + self->index % 4);
    expect_invalid(nf_run(t->stream, &t->x->view, &step, 1, &t->y->view), cause);
}

static void make_calls(worker *self, int64_t count)
{
    for (int64_t call = 0; call < count && !test_has_failed(); call++) {
        const uint64_t chance = ref_random(&self->state) % RARE;
        const size_t small = ref_random(&self->state) % (COUNT(mix) - 1);
        const job *j = &self->jobs[chance == 0 ? COUNT(mix) - 1 : small];
        char text[64];
        if (chance == 1)
            renew_stream(self);
        j->trial->stream = self->stream;
        if (chance % 16 == 2)
            fail_with_own_message(self, j->trial);
        if (chance % 16 == 3 && ok(trial_explain(j->trial, text, sizeof text)))
            ok(trial_prepare(j->trial));
        if (chance % 16 == 4)
            repeat_with_own_scratch(self, j);
        else
            repeat_job(self, j, NULL);
    }
}

/* With the stream's scratch at its largest, so that two readings can be compared. */
static void hold_still_for_a_reading(worker *self)
{
    for (size_t i = 0; i < COUNT(mix) && !test_has_failed(); i++) {
        self->jobs[i].trial->stream = self->stream;
        repeat_job(self, &self->jobs[i], NULL);
    }
    pthread_barrier_wait(&shared.barrier);
    pthread_barrier_wait(&shared.barrier);
}

static void *work(void *argument)
{
    worker *self = argument;
    renew_stream(self);
    open_jobs(self);
    const int64_t warm_up = shared.calls_each / 10;
    make_calls(self, warm_up);
    hold_still_for_a_reading(self);
    make_calls(self, shared.calls_each - warm_up);
    hold_still_for_a_reading(self);

    for (job *j = self->jobs; j < self->jobs + COUNT(mix); j++) {
        for (int k = 0; k < j->trial->buffer_count; k++)
            free(j->right[k]);
        trial_close(j->trial);
    }
    free(self->seen);
    nf_stream_destroy(self->stream);
    return NULL;
}

/* The bytes that malloc has given out; 0 where it won't say, as under a sanitizer. */
static int64_t take_reading(void)
{
    int64_t bytes = 0;
    pthread_barrier_wait(&shared.barrier);
#if defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 233
    const struct mallinfo2 heap = mallinfo2();
    bytes = (int64_t)(heap.uordblks + heap.hblkhd);
#endif
    pthread_barrier_wait(&shared.barrier);
    return bytes;
}

/* llvmpipe compiles for each queue, for minutes, unless a kernel is in its cache already. */
static void fill_llvmpipes_cache(void)
{
    if (!target_is_llvmpipe())
        return;
    for (size_t i = 0; i < COUNT(mix); i++) {
        trial *t = trial_open(&mix[i]);
        trial_run(t);
        trial_close(t);
    }
}

static void eight_threads_get_right_results_in_flat_memory(void)
{
    const int64_t usual = target.quick ? QUICK_CALLS : DEFAULT_CALLS;
    shared.calls_each = (target.random_count ? target.random_count : usual) / THREADS;
    fill_llvmpipes_cache();
    assert_ok(nf_context_create(&target.options, &shared.context));
    require(pthread_barrier_init(&shared.barrier, NULL, THREADS + 1) == 0);

    worker *workers = ref_alloc(THREADS, sizeof *workers);
    for (int i = 0; i < THREADS; i++) {
        workers[i].index = i;
        workers[i].state = target.seed + (uint64_t)i;
        require(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    }
    const int64_t early = take_reading(), late = take_reading();
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    free(workers);
    pthread_barrier_destroy(&shared.barrier);
    nf_context_destroy(shared.context);

    if (early > 0)
        printf("the heap went from %" PRId64 " to %" PRId64 " bytes\n", early, late);
    if (late - early > ALLOWED_GROWTH_BYTES)
        report_failure("the heap grew by %" PRId64 " bytes", late - early);
}

void add_threads_tests(void)
{
    ADD_TEST(eight_threads_get_right_results_in_flat_memory, QUICK);
}
