// The public header is valid C++, and its functions have C linkage.
#include <normfuse/normfuse.h>

int main()
{
    nf_tensor x{};
    x.dtype = NF_F32;
    x.rank = 2;
    x.shape[0] = 3;
    x.shape[1] = 8;
    const nf_step steps[] = {nf_rms_norm(nf_axis(-1), nullptr, 1e-5f), nf_swiglu(-1)};
    int rank = 0;
    int64_t shape[NF_MAX_RANK] = {};
    const nf_status status = nf_output_shape(&x, steps, 2, &rank, shape);
    return status == NF_OK && rank == 2 && shape[1] == 4 ? 0 : 1;
}
