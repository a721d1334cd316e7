/* The program's one kernel. The build options say which: NF_NAME runs NF_BODY on an NF_LAUNCH. */

#define NF_PARAMETER(i) __global char *buffer##i,
#define NF_ARGUMENT(i) buffer##i,

#if NF_SUBGROUP_SIZE
__attribute__((intel_reqd_sub_group_size(NF_SUBGROUP_SIZE)))
#endif
#ifndef NF_LLVMPIPE
__kernel void
NF_NAME(NF_EACH_BUFFER(NF_PARAMETER) const NF_LAUNCH launch, __local float4 *shared)
{
#ifdef NF_POCL
    /* A launch without buffers is a rehearsal: it only makes PoCL finish compiling. */
#define NF_IS_ABSENT(i) &&buffer##i == 0
    if (true NF_EACH_BUFFER(NF_IS_ABSENT))
        return;
#endif
    const nf_buffers buffers = {NF_EACH_BUFFER(NF_ARGUMENT)};
    NF_BODY(&launch, &buffers, (__local float *)shared);
}
#else
__kernel void NF_NAME(NF_EACH_BUFFER(NF_PARAMETER) const NF_LAUNCH launch, __local float4 *shared,
                      volatile __global uint *was_cut_short)
{
    const nf_buffers buffers = {NF_EACH_BUFFER(NF_ARGUMENT)};
    /* Mesa's llvmpipe crashes on an argument that is indexed at run time. A copy in another type
     * is one that its compiler doesn't see through. */
    typedef struct {
        ulong words[sizeof(NF_LAUNCH) / sizeof(ulong)];
    } nf_words;
    union {
        nf_words raw;
        NF_LAUNCH launch;
    } copy;
    copy.raw = *(const nf_words *)&launch;
    NF_BODY(&copy.launch, &buffers, (__local float *)shared);

    /* It allows a work-item 65,535 turns of all its loops together, and from then on leaves each
     * loop after one turn. This loop, whose length no compiler can know, shows that. */
    uint turns = 0;
    while (turns < 3 + *was_cut_short)
        turns++;
    if (turns < 3)
        *was_cut_short = 1;
}
#endif
