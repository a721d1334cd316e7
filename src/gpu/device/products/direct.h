/* A convolution summed term by term from memory, for groups too narrow to fill a tile. */

/* A tap that reaches an output, and the input that it takes, which may lie outside x. */
typedef struct nf_tap {
    nf_u32 index;
    int input;
} nf_tap;

/* Its index is the number of taps if there is none. */
NF_FN nf_tap first_tap(const nf_launch_axis *axis, nf_u32 output)
{
    nf_u32 input = output + axis->padding;
    const nf_u32 phase = take(&input, axis->stride);
    nf_tap tap = {axis->taps, 0};
    NF_NO_UNROLL
    for (nf_u32 index = 0; index < min(axis->period, axis->taps); index++) {
        nf_u32 reach = index * axis->dilation;
        if (take(&reach, axis->stride) == phase) {
            tap.index = index;
            tap.input = (int)input - (int)reach;
        }
    }
    return tap;
}

NF_FN nf_tap next_tap(const nf_launch_axis *axis, nf_tap tap)
{
    tap.index += axis->period;
    tap.input -= (int)axis->retreat;
    return tap;
}

NF_FN bool is_inside(const nf_launch_axis *axis, int input)
{
    return (nf_u32)input < axis->inputs;
}

/* The sum for one output channel of a pixel, whose first taps are given. */
NF_FN float sum_terms(const nf_product_launch *launch, const nf_buffers *buffers, nf_u32 sample,
                      nf_u32 channel, nf_tap down, nf_tap leftmost)
{
    const nf_launch_axis *height = &launch->height, *width = &launch->width;
    const nf_launch_factor *x = &launch->x, *weight = &launch->weight;
    nf_u32 group = channel, terms = 0;
    channel = take(&group, launch->out_channels);
    const nf_pointer image =
        buffer_at(buffers, NF_BUFFER_X, x->offset + sample * x->row + group * x->group);
    const nf_pointer taps = buffer_at(
        buffers, NF_BUFFER_WEIGHT, weight->offset + channel * weight->row + group * weight->group);
    float total = 0.0f, sum = 0.0f;
    NF_NO_UNROLL
    for (; down.index < height->taps; down = next_tap(height, down)) {
        NF_NO_UNROLL
        for (nf_tap across = leftmost; across.index < width->taps;
             across = next_tap(width, across)) {
            if (!is_inside(height, down.input) || !is_inside(width, across.input))
                continue;
            nf_pointer a = image + down.input * x->along[0] + across.input * x->along[1];
            nf_pointer b = taps + down.index * weight->along[0] + across.index * weight->along[1];
            NF_NO_UNROLL
            for (nf_u32 i = 0; i < launch->in_channels; i++, a += x->depth, b += weight->depth) {
                sum = fma(load_value(x->type, a), load_value(weight->type, b), sum);
                if (++terms % NF_RUN_TERMS == 0)
                    end_run(1, &total, &sum);
            }
        }
    }
    return total + sum;
}

/* The sums of a strip, whose channels may be of different groups. They enter v at its end and move
 * down, because registers can't be indexed at run time. */
NF_FN void sum_directly(const nf_product_launch *launch, const nf_buffers *buffers,
                        const nf_strip *strip, float *v)
{
    const nf_tap down = first_tap(&launch->height, strip->at[NF_OUT_Y]);
    const nf_tap leftmost = first_tap(&launch->width, strip->at[NF_OUT_X]);
    NF_NO_UNROLL
    for (int i = 0; i < NF_STRIP; i++) {
        NF_UNROLL
        for (int j = 0; j < NF_STRIP - 1; j++)
            v[j] = v[j + 1];
        if (i < strip->valid)
            v[NF_STRIP - 1] =
                sum_terms(launch, buffers, strip->at[NF_OUT_SAMPLE],
                          strip->at[NF_OUT_CHANNEL] + i * strip->step, down, leftmost);
    }
}

/* A thread has one strip, which spans all the channels. Neighbours write neighbouring outputs. */
NF_FN void direct_product(const nf_product_launch *launch, const nf_buffers *buffers,
                          NF_SHARED float *shared)
{
    nf_u32 rest = block_index() * block_size() + thread_index();
    nf_strip strip;
    if (launch->channels_last)
        strip.at[NF_OUT_CHANNEL] = take(&rest, launch->parts);
    strip.at[NF_OUT_X] = take(&rest, launch->width.pixels);
    strip.at[NF_OUT_Y] = take(&rest, launch->height.pixels);
    if (!launch->channels_last)
        strip.at[NF_OUT_CHANNEL] = take(&rest, launch->parts);
    strip.at[NF_OUT_SAMPLE] = rest;
    strip.step = launch->parts.value;
    strip.valid = quotient(launch->channels - 1 - strip.at[NF_OUT_CHANNEL], launch->parts) + 1;
    if (rest >= launch->samples)
        return;
    float v[NF_STRIP] = {0};
    sum_directly(launch, buffers, &strip, v);
    finish(launch, buffers, &strip, NF_STRIP, v);
}
