/* The program's one kernel. The build options say which: NF_NAME runs NF_BODY on an NF_LAUNCH. */

#define NF_PARAMETER(i) __global char *buffer##i,
#define NF_ARGUMENT(i) buffer##i,

__kernel void NF_NAME(NF_EACH_BUFFER(NF_PARAMETER) const NF_LAUNCH launch, __local float4 *shared)
{
    const nf_buffers buffers = {NF_EACH_BUFFER(NF_ARGUMENT)};
    NF_BODY(&launch, &buffers, (__local float *)shared);
}
