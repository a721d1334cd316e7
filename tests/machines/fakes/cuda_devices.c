/* The fake libcuda: devices, contexts and memory. */
#include "machines/fakes/libcuda.h"

static bool is_initialized;

CUresult result_of(const char *function)
{
    if (!RULE(is_initialized, "%s came before cuInit", function))
        return CUDA_ERROR_NOT_INITIALIZED;
    if (!is_to_fail(function))
        return CUDA_SUCCESS;
    return machine.fault == DEVICE_IS_LOST ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult result_in_context(const char *function)
{
    return RULE(current_context(), "%s needs a current context", function)
               ? result_of(function)
               : CUDA_ERROR_INVALID_CONTEXT;
}

static _Thread_local CUstreamCaptureMode capture_mode;

bool expect_no_capture(const char *function)
{
    return RULE(!machine.capturing, "%s would end the capture", function) &&
           RULE(!machine.another_thread_captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
                "%s would end another thread's capture", function);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    const CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags)
{
    is_initialized = RULE(flags == 0, "cuInit has flags");
    return machine.init_error ? (CUresult)machine.init_error : result_of(__func__);
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = "the fake driver's reason";
    return error == CUDA_ERROR_STUB_LIBRARY ? error : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    BEGIN;
    *version = machine.driver_version ? machine.driver_version : CUDA_VERSION;
    return CUDA_SUCCESS;
}

/* Devices -------------------------------------------------------------------------------------- */

/* A CUdevice is opaque, so these differ from the index. */
enum { FIRST_HANDLE = 100 };

static int index_of(CUdevice device)
{
    require(device >= FIRST_HANDLE && machine.cuda[device - FIRST_HANDLE].name);
    return device - FIRST_HANDLE;
}

CUresult cuDeviceGetCount(int *count)
{
    BEGIN;
    for (*count = 0; *count < MAX_GPUS && machine.cuda[*count].name;)
        ++*count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index)
{
    BEGIN;
    *device = FIRST_HANDLE + index_of(FIRST_HANDLE + index);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device)
{
    BEGIN;
    snprintf(name, (size_t)capacity, "%s", machine.cuda[index_of(device)].name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
    BEGIN;
    *bytes = (size_t)(80 + index_of(device)) << 30;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device)
{
    BEGIN;
    const cuda_gpu *gpu = &machine.cuda[index_of(device)];
    if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = gpu->capability / 10;
    else if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        *value = gpu->capability % 10;
    else if (name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        *value = gpu->multiprocessors;
    else if (name == CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)
        *value = gpu->capability >= 90;
    else if (name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)
        *value = (gpu->shared_kib + 1) << 10;
    else if (name == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
        *value = gpu->multiprocessors * (384 << 10);
    else if (name == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
        *value = 2600000;
    else if (name == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)
        *value = gpu->multiprocessors * 40;
    else
        report_failure("the fake driver lacks device attribute %d", (int)name);
    return CUDA_SUCCESS;
}

/* Contexts ------------------------------------------------------------------------------------- */

static CUcontext primaries[MAX_GPUS];
static _Thread_local CUcontext stack[8];
static _Thread_local size_t depth;

CUcontext current_context(void)
{
    return depth ? stack[depth - 1] : NULL;
}

/* The stack of contexts is the thread's, and outlasts the device. */
static CUresult result_on_the_host(const char *function)
{
    return machine.fault == DEVICE_IS_LOST ? CUDA_SUCCESS : result_of(function);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    BEGIN;
    const int index = index_of(device);
    GIVE_FAILURE((CUresult)machine.cuda[index].open_error);
    if (!primaries[index])
        primaries[index] = make_object("context", sizeof **context);
    *context = primaries[index];
    (*context)->device = index;
    (*context)->retains++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    CUcontext *primary = &primaries[index_of(device)];
    if (expect_object("context", *primary) && --(*primary)->retains == 0) {
        drop_object("context", *primary);
        *primary = NULL;
    }
    return result_of(__func__);
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    GIVE_FAILURE(result_on_the_host(__func__));
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    require(current_context());
    *device = FIRST_HANDLE + current_context()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    GIVE_FAILURE(result_on_the_host(__func__));
    require(expect_object("context", context) && depth < COUNT(stack));
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    require(depth > 0);
    *context = stack[--depth];
    return result_on_the_host(__func__);
}

/* Memory --------------------------------------------------------------------------------------- */

/* There is nothing behind an address. Each allocation starts in the middle of a slot of its own. */
enum { SLOTS = 512, SLOT_BITS = 40 };
static const uint64_t first_slot = UINT64_C(0x5a00) << 48;

typedef struct allocation {
    CUdeviceptr start;
    size_t bytes;
    int device;
} allocation;

static allocation *slots[SLOTS];

static uint64_t slot_of(uint64_t address)
{
    return (address - first_slot) >> SLOT_BITS;
}

static allocation *allocation_near(uint64_t address)
{
    const uint64_t slot = slot_of(address);
    const bool is_live = slot < SLOTS && is_object("device allocation", slots[slot]) &&
                         slot_of(slots[slot]->start) == slot;
    return is_live ? slots[slot] : NULL;
}

bool expect_allocated(CUdeviceptr start, size_t bytes)
{
    const allocation *found = allocation_near(start);
    return RULE(found && found->device == current_context()->device && start >= found->start &&
                    start + bytes <= found->start + found->bytes,
                "%zu bytes at %llx are not in an allocation of this device", bytes, start);
}

bool expect_if_address(uint64_t word, const char *kernel)
{
    const allocation *found = allocation_near(word);
    return RULE(slot_of(word) >= SLOTS || (found && found->device == current_context()->device),
                "%s is given memory that is freed, or another device's", kernel);
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes)
{
    static uint64_t next; /* so that a freed address stays unused for a while */
    BEGIN_IN_CONTEXT;
    if (!RULE(bytes > 0, "cuMemAlloc of no bytes") || !expect_no_capture(__func__))
        return CUDA_ERROR_INVALID_VALUE;
    if (bytes >> (SLOT_BITS - 1))
        return CUDA_ERROR_OUT_OF_MEMORY;
    do
        *pointer = first_slot + ((2 * (++next % SLOTS) + 1) << (SLOT_BITS - 1));
    while (allocation_near(*pointer));
    allocation *made = slots[next % SLOTS] = make_object("device allocation", sizeof *made);
    *made = (allocation){*pointer, bytes, current_context()->device};
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr pointer)
{
    allocation *found = allocation_near(pointer);
    if (RULE(found && found->start == pointer, "cuMemFree of no allocation") &&
        expect_no_capture(__func__))
        drop_object("device allocation", found);
    return result_in_context(__func__);
}

/* An address that the driver doesn't know is no error, and has attributes of zero. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values,
                                CUdeviceptr pointer)
{
    BEGIN;
    const allocation *near = allocation_near(pointer), none = {0};
    const allocation *found = near && pointer - near->start < near->bytes ? near : &none;
    for (unsigned i = 0; i < count; i++) {
        if (names[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = found->bytes ? CU_MEMORYTYPE_DEVICE : 0;
        else if (names[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(bool *)values[i] = false;
        else if (names[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[i] = found->device;
        else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)values[i] = found->start;
        else if (names[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)values[i] = found->bytes;
        else
            report_failure("the fake driver lacks pointer attribute %d", (int)names[i]);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    BEGIN_IN_CONTEXT;
    queue_work(stream);
    return valid_if(from && expect_allocated(to, bytes) && expect_stream(stream));
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    BEGIN_IN_CONTEXT;
    memset(to, 0, bytes);
    queue_work(stream);
    return valid_if(expect_allocated(from, bytes) && expect_stream(stream));
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    BEGIN_IN_CONTEXT;
    queue_work(stream);
    return valid_if(expect_allocated(to, bytes) && expect_allocated(from, bytes) &&
                    expect_stream(stream));
}
