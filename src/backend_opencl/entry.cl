/* The program's one kernel. The build options say which: NF_NAME runs NF_BODY on an NF_LAUNCH. */

#define NF_PARAMETER(i) __global char *buffer##i,
#define NF_ARGUMENT(i) buffer##i,

__kernel void NF_NAME(NF_EACH_BUFFER(NF_PARAMETER) const NF_LAUNCH launch, __local float4 *shared)
{
    const nf_buffers buffers = {NF_EACH_BUFFER(NF_ARGUMENT)};
#ifndef NF_LLVMPIPE
    NF_BODY(&launch, &buffers, (__local float *)shared);
#else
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
#endif
}
