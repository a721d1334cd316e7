/* The one place where the core names back ends, and the questions that need no context. */
#include "core/runtime/context.h"
#include "core/runtime/options.h"
#include "core/runtime/process.h"

#include <stdatomic.h>

static const nf_backend_table *const built[NF_BACKEND_COUNT + 1] = {
    NULL,
#ifdef NF_HAVE_CPU
    [NF_BACKEND_CPU] = &nf_cpu_backend,
#endif
#ifdef NF_HAVE_CUDA
    [NF_BACKEND_CUDA] = &nf_cuda_backend,
#endif
#ifdef NF_HAVE_OPENCL
    [NF_BACKEND_OPENCL] = &nf_opencl_backend,
#endif
};

/* One more than the generation of the process that found the back end's devices; 0 until then. */
static atomic_uint started_in[NF_BACKEND_COUNT + 1];

/* A driver's threads don't survive a fork, and a child that uses it may wait for them forever. */
static nf_status check_not_inherited(nf_backend backend)
{
    const unsigned started = atomic_load(&started_in[backend]);
    if (backend != NF_BACKEND_CPU && started != 0 && started != nf_process_generation() + 1)
        return nf_fail(NF_ERROR_UNAVAILABLE,
                       "the %s driver was started before a fork, and only the parent can use it",
                       nf_backend_name(backend));
    return NF_OK;
}

const char *nf_backend_name(nf_backend backend)
{
    switch (backend) {
    case NF_BACKEND_CPU:
        return "cpu";
    case NF_BACKEND_CUDA:
        return "cuda";
    case NF_BACKEND_OPENCL:
        return "opencl";
    }
    return "unknown";
}

nf_status nf_device_count(nf_backend backend, int *count)
{
    if (!count)
        return nf_fail(NF_ERROR_INVALID, "count is NULL");
    *count = 0;
    if (backend < NF_BACKEND_CPU || backend > NF_BACKEND_OPENCL)
        return nf_fail(NF_ERROR_INVALID, "backend is %d, which is no nf_backend", (int)backend);
    if (!built[backend])
        return nf_fail(NF_ERROR_UNAVAILABLE, "this library was built without the %s back end",
                       nf_backend_name(backend));

    int found = 0;
    NF_TRY(check_not_inherited(backend));
    if (built[backend]->count_devices(&found) != NF_OK)
        return NF_ERROR_UNAVAILABLE;
    atomic_store(&started_in[backend], nf_process_generation() + 1);
    *count = found;
    return NF_OK;
}

nf_status nf_find_device(nf_backend backend, int index, const nf_backend_table **table)
{
    if (index < 0)
        return nf_fail(NF_ERROR_INVALID, "the device index is %d; it must not be negative", index);
    int count;
    NF_TRY(nf_device_count(backend, &count));
    if (index >= count)
        return nf_fail(NF_ERROR_UNAVAILABLE, "there is no device %s:%d; the back end has %d",
                       nf_backend_name(backend), index, count);
    *table = built[backend];
    return NF_OK;
}

nf_status nf_device_query(nf_backend backend, int index, nf_device_info *info)
{
    const nf_backend_table *table;
    NF_TRY(nf_find_device(backend, index, &table));
    nf_device_info found = {.size = sizeof found, .backend = (int32_t)backend, .index = index};
    NF_TRY(table->query_device(index, &found));
    return nf_write_device_info(&found, info);
}
