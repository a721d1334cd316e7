/* ONNX's conformance cases. Each is also held to the reference, so they vouch for it too. */
#include "forward/onnx_operators.h"
#include "harness/routes.h"

/* Element i of ONNX's output `slot`, from what the library wrote. */
static double output(const trial *t, int slot, int64_t i)
{
    const ref_step *step = &t->c->steps[0].step;
    if (slot == 0)
        return ref_read(t->y->result, t->y->spec.dtype, i);
    if (step->op == REF_LAYER_NORM) {
        const nf_stats *record = (const nf_stats *)t->tensors[0][REF_RECORDS]->result + i;
        return slot == 1 ? record->mean : 1 / sqrt((double)record->m2 / record->count + step->eps);
    }
    const buffer *running = t->tensors[0][slot == 1 ? REF_RUNNING_MEAN : REF_RUNNING_VAR];
    double moved = ref_read(running->result, NF_F32, i);
    if (slot == 1)
        return moved;
    /* ONNX moves towards the biased variance. */
    double old = (1 - step->momentum) * running->before.value[i];
    double count = (double)ref_count(&t->x->spec.shape) / (double)t->x->spec.shape.size[1];
    return old + (moved - old) * (count - 1) / count;
}

static void check_outputs(const trial *t, const onnx_case *from)
{
    const ref_shape *shape = &t->y->spec.shape;
    const ref_shape stated = onnx_shape(from, &from->out[0]);
    assert_int_equal(shape->rank, stated.rank);
    assert_memory_equal(shape->size, stated.size, sizeof shape->size);
    for (int slot = 0; slot < ONNX_MAX_SLOTS && from->out[slot].value; slot++) {
        for (int64_t i = 0; i < ref_count(&from->out[slot].shape); i++) {
            double got = output(t, slot, i), want = from->out[slot].value[i];
            if (isfinite(want) ? fabs(got - want) <= 1e-3 * fabs(want) + 1e-6
                               : got == want || (isnan(got) && isnan(want)))
                continue;
            char fault[FAULT_TEXT];
            snprintf(fault, sizeof fault, "output %d at %d: got %.9g, ONNX has %.9g", slot, (int)i,
                     got, want);
            trial_report(t, fault);
            return;
        }
    }
}

static void check_operator(const void *row)
{
    const onnx_operator *kind = row;
    if (!target.onnx_folder)
        end_skipped("no --onnx folder");
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.txt", target.onnx_folder, kind->name);
    FILE *file = fopen(path, "r");
    if (!file) {
        report_failure("can't open %s", path);
        return;
    }
    int count = 0;
    for (onnx_case from; onnx_read(file, &from); onnx_free(&from), count++) {
        case_step steps[5] = {{.step.op = kind->op}};
        kind->translate(&from, steps);
        test_case c = {from.name, .x = onnx_x(&from), .steps = steps};
        c.y.dtype = REF_IS_EXTREME(kind->op) ? NF_I64 : NF_F32;
        trial *t = trial_open(&c);
        for (int route = 0; trial_take_route(t, route); route++) {
            if (trial_load(t) && trial_run(t))
                check_outputs(t, &from);
        }
        trial_close(t);
    }
    fclose(file);
    assert_int_equal(count, kind->case_count);
}

void add_onnx_tests(void)
{
    for (size_t i = 0; i < onnx_operator_count; i++)
        add_row_test(NULL, onnx_operators[i].name, check_operator, &onnx_operators[i], FULL_RUN);
}
