/* A replay must make the very launches that planning the call again would. */
#include "core/runtime/replay.h"
#include "machines/unusual.h"

#include <unistd.h>

enum { SCRATCH_BYTES = 128 << 20 };

/* clang-format off */
static const test_case further_routes[] = {
    {"dropout", .x = {SHAPE(64, 768)}, CHAIN(DROPOUT(0.1f), WITH(ADD, FULL), WITH(STORE, FULL), LAYER_NORM(LAST, SAVE_STATS))},
    {"backward_dropout", .x = {SHAPE(4096, 768)}, .backward = true, CHAIN(DROPOUT(0.1f), WITH(ADD, FULL), LAYER_NORM(LAST))},
    {"in_place", .x = {SHAPE(70, 96), .name = 'x'}, .y = {.name = 'x'}, CHAIN(WITH(ADD, FULL, .name = 'r'), WITH(STORE, FULL, .name = 'r'), RMS_NORM(LAST))},
};
/* clang-format on */

/* A case with its own tensors and scratch. */
typedef struct instance {
    call_site site;
    nf_tensor scratch;
    nf_tensor_list list;
} instance;

static void open_instance(nf_context *context, const test_case *c, instance *made)
{
    made->site = open_site(context, "cuda", c);
    assert_ok(nf_tensor_alloc(context, NF_I8, 1, (int64_t[]){SCRATCH_BYTES}, &made->scratch));
    made->list = (nf_tensor_list){1, {&made->scratch}};
    for (int i = 0; i < made->site.t->buffer_count; i++)
        made->list.tensors[made->list.count++] = &made->site.t->buffers[i]->view;
}

static void close_instance(instance *made)
{
    assert_ok(nf_tensor_free(made->site.t->context, &made->scratch));
    close_site(&made->site);
}

static nf_status call(const instance *on)
{
    machine.launch_digest = 0;
    return trial_call(on->site.t,
                      &(nf_run_options){.size = sizeof(nf_run_options), .scratch = &on->scratch});
}

static nf_replay *record(const instance *on)
{
    nf_start_recording(on->site.t->stream, &on->list);
    const nf_status status = call(on);
    assert_ok(status);
    return nf_end_recording(on->site.t->stream, status);
}

static bool has_product(const test_case *c)
{
    return REF_IS_PRODUCT(c->steps[0].step.op);
}

static void makes_the_launches_of_a_new_plan(const void *row)
{
    add_cuda_gpu(NULL);
    setenv("NORMFUSE_PIPES", "off", 1);
    setenv("NORMFUSE_COMPILE", "never", 1);
    nf_context *context = open_context("cuda");
    nf_stream *stream = nf_default_stream(context);
    instance both[2];
    open_instance(context, row, &both[0]);
    open_instance(context, row, &both[1]);
    nf_replay *replay = record(&both[0]);
    assert_int_equal(replay == NULL, has_product(row));
    uint64_t earlier = machine.launch_digest;
    for (int turn = 1; replay && turn < 4; turn++) {
        const instance *on = &both[turn % 2];
        assert_ok(call(on));
        const uint64_t planned = machine.launch_digest;
        require(planned != earlier && nf_replay_fits(replay, stream, &on->list));
        machine.launch_digest = 0;
        assert_ok(nf_run_replay(replay, stream, &on->list));
        require(machine.launch_digest == planned);
        earlier = planned;
    }
    nf_free_replay(replay);
    close_instance(&both[0]);
    close_instance(&both[1]);
    nf_context_destroy(context);
}

MACHINE_TEST(tensors_that_would_get_another_plan_or_a_refusal_do_not_fit)
{
    add_cuda_gpu(NULL);
    setenv("NORMFUSE_COMPILE", "never", 1);
    nf_context *context = open_context("cuda");
    instance on;
    open_instance(context, &routes[0], &on);
    nf_replay *replay = record(&on);
    nf_tensor *x = &on.site.t->x->view;
    const nf_tensor usual = *x;
    nf_tensor others[] = {usual, usual, usual, usual, usual, usual, usual};
    others[0].data = (char *)usual.data + 4;
    others[1].data = (char *)on.site.t->y->view.data + 64;
    others[2].data = NULL;
    others[3].dtype = NF_BF16;
    others[4].shape[0]--;
    others[5].strides[0] = 0;
    others[6].device++;
    for (size_t i = 0; i < COUNT(others); i++) {
        *x = others[i];
        require(!nf_replay_fits(replay, on.site.t->stream, &on.list));
    }
    *x = usual;
    require(nf_replay_fits(replay, on.site.t->stream, &on.list));
    nf_free_replay(replay);
    close_instance(&on);
    nf_context_destroy(context);
}

MACHINE_TEST(the_interpreter_is_not_recorded_while_a_kernel_may_come)
{
    add_gpu_with_nvrtc("");
    machine.nvrtc.is_held = true;
    nf_context *context = open_context("cuda");
    instance on;
    open_instance(context, &forward_chain, &on);
    for (int i = 0; i < 3; i++)
        require(record(&on) == NULL);
    machine.nvrtc.is_held = false;
    nf_replay *replay = NULL;
    WAIT_UNTIL((replay = record(&on)) != NULL);
    const long compiled = machine.compiled_launches;
    assert_ok(nf_run_replay(replay, on.site.t->stream, &on.list));
    assert_int_equal(machine.compiled_launches, compiled + 1);
    nf_free_replay(replay);
    close_instance(&on);
    nf_context_destroy(context);
}

void add_replays_tests(void)
{
    for (const test_case *c = routes; c < routes + route_count; c++)
        ADD_MACHINE_ROW(makes_the_launches_of_a_new_plan, c->name, c);
    for (const test_case *c = further_routes; c < further_routes + COUNT(further_routes); c++)
        ADD_MACHINE_ROW(makes_the_launches_of_a_new_plan, c->name, c);
    ADD_MACHINE_TEST(tensors_that_would_get_another_plan_or_a_refusal_do_not_fit);
    ADD_MACHINE_TEST(the_interpreter_is_not_recorded_while_a_kernel_may_come);
}
