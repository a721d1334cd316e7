/* The fake libOpenCL: programs and launches, within the least that OpenCL 1.2 promises. */
#include "machines/fakes/opencl.h"

enum { MAX_ARGUMENT_BYTES = 1024, MAX_ARGUMENTS = 32, MAX_NAME = 96 };

/* What the fake's compiler makes. */
typedef struct binary {
    int driver_version, format;
    char kernel[MAX_NAME];
} binary;

struct _cl_program {
    counted base;
    const char *source;    /* NULL if it was made from a binary */
    char kernel[MAX_NAME]; /* empty until it is built */
};

struct _cl_kernel {
    counted base;
    char name[MAX_NAME];
    cl_uint argument_count;
    struct argument {
        size_t bytes, local_bytes;
        cl_mem buffer;
    } arguments[MAX_ARGUMENTS];
};

cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char **texts,
                                     const size_t *lengths, cl_int *result)
{
    require(expect_object("cl_context", context) && count == 1 && !lengths);
    cl_program made = create(__func__, "cl_program", sizeof *made, context, result);
    if (made)
        made->source = texts[0];
    return made;
}

/* A real driver may crash on a binary that is damaged, or another version's. */
cl_program clCreateProgramWithBinary(cl_context context, cl_uint count, const cl_device_id *devices,
                                     const size_t *lengths, const unsigned char **binaries,
                                     cl_int *statuses, cl_int *result)
{
    binary given;
    require(count == 1 && devices[0] == (cl_device_id)context->gpu && !statuses && !result &&
            lengths[0] == sizeof given);
    memcpy(&given, binaries[0], sizeof given);
    require(given.driver_version == machine.driver_version);
    if (given.format != machine.binary_format)
        return NULL;
    cl_program made = create(__func__, "cl_program", sizeof *made, context, result);
    if (made)
        memcpy(made->kernel, given.kernel, sizeof made->kernel);
    return made;
}

cl_int clGetProgramInfo(cl_program program, cl_program_info name, size_t capacity, void *value,
                        size_t *needed)
{
    BEGIN;
    if (name == CL_PROGRAM_BINARY_SIZES)
        return REPLY(size_t, sizeof(binary));
    require(name == CL_PROGRAM_BINARIES && capacity == sizeof(void *));
    binary made = {machine.driver_version, machine.binary_format, ""};
    memcpy(made.kernel, program->kernel, sizeof made.kernel);
    memcpy(*(void **)value, &made, sizeof made);
    return CL_SUCCESS;
}

static void read_definition(const char *options, const char *macro, char value[MAX_NAME])
{
    const char *at = strstr(options, macro);
    require(at && sscanf(at + strlen(macro), "%95s", value) == 1);
}

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *devices,
                      const char *options, void (*notify)(cl_program, void *), void *data)
{
    BEGIN;
    const opencl_gpu *gpu = program->base.context->gpu;
    require(count == 1 && devices[0] == (cl_device_id)gpu && !notify && !data);
    require(!strchr(options, ',')); /* as a number would have, in another locale */
    require(has_extension(gpu, "cl_nv_compiler_options") ||
            (!strstr(options, "-cl-nv-") && strstr(options, "-DNF_PTX=0 ")));
    machine.built_with_subgroups = strstr(options, "-DNF_SUBGROUPS") != NULL;
    char subgroup_size[MAX_NAME];
    read_definition(options, "-DNF_SUBGROUP_SIZE=", subgroup_size);
    machine.built_subgroup_size = (int)strtol(subgroup_size, NULL, 10);
    require(!machine.built_subgroup_size || has_extension(gpu, "cl_intel_required_subgroup_size"));
    const char *language = strstr(options, "-cl-std=CL");
    require(language);
    const char major = language[strlen("-cl-std=CL")];
    require(major == '1' ? !machine.built_with_subgroups
                         : major == gpu->version[strlen("OpenCL ")]);
    if (!program->source)
        return CL_SUCCESS;
    machine.compilations++;
    if (gpu->cannot_compile)
        return CL_BUILD_PROGRAM_FAILURE;
    char body[MAX_NAME], definition[2 * MAX_NAME];
    read_definition(options, "-DNF_NAME=", program->kernel);
    read_definition(options, "-DNF_BODY=", body);
    snprintf(definition, sizeof definition, "void %s(", body);
    return RULE(strstr(program->source, definition), "the source has no function %s", body)
               ? CL_SUCCESS
               : CL_BUILD_PROGRAM_FAILURE;
}

cl_int clGetProgramBuildInfo(cl_program program, cl_device_id device, cl_program_build_info name,
                             size_t capacity, void *value, size_t *needed)
{
    BEGIN;
    require(expect_object("cl_program", program) && device && name == CL_PROGRAM_BUILD_LOG);
    return REPLY_TEXT("the fake compiler's log");
}

cl_int clReleaseProgram(cl_program program)
{
    return release(__func__, "cl_program", program);
}

cl_kernel clCreateKernel(cl_program program, const char *name, cl_int *result)
{
    require(expect_object("cl_program", program) && strcmp(name, program->kernel) == 0);
    cl_kernel made = create(__func__, "cl_kernel", sizeof *made, program->base.context, result);
    if (made)
        memcpy(made->name, program->kernel, sizeof made->name);
    return made;
}

cl_int clReleaseKernel(cl_kernel kernel)
{
    return release(__func__, "cl_kernel", kernel);
}

static size_t local_bytes_of(cl_kernel kernel)
{
    /* NVIDIA's driver keeps a little for itself. */
    size_t bytes = kernel->base.context->gpu->nvidia_major ? 16 : 0;
    for (cl_uint i = 0; i < kernel->argument_count; i++)
        bytes += kernel->arguments[i].local_bytes;
    return bytes;
}

cl_int clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id device,
                                cl_kernel_work_group_info name, size_t capacity, void *value,
                                size_t *needed)
{
    BEGIN;
    require(expect_object("cl_kernel", kernel));
    if (name == CL_KERNEL_WORK_GROUP_SIZE)
        return REPLY(size_t, ((const opencl_gpu *)device)->kernel_limit);
    require(name == CL_KERNEL_LOCAL_MEM_SIZE);
    return REPLY(cl_ulong, local_bytes_of(kernel));
}

/* No value means local memory, and one of a pointer's size a buffer. */
cl_int clSetKernelArg(cl_kernel kernel, cl_uint index, size_t bytes, const void *value)
{
    BEGIN;
    require(expect_object("cl_kernel", kernel) && index < MAX_ARGUMENTS);
    if (!RULE(bytes > 0, "argument %u of %s has no bytes", index, kernel->name))
        return CL_INVALID_ARG_SIZE;
    kernel->arguments[index] = (struct argument){
        .bytes = value ? bytes : sizeof(cl_mem),
        .local_bytes = value ? 0 : bytes,
        .buffer = value && bytes == sizeof(cl_mem) ? *(const cl_mem *)value : NULL};
    if (index >= kernel->argument_count)
        kernel->argument_count = index + 1;
    return CL_SUCCESS;
}

static bool expect_arguments(cl_kernel kernel)
{
    size_t bytes = 0;
    for (cl_uint i = 0; i < kernel->argument_count; i++) {
        const struct argument *argument = &kernel->arguments[i];
        require(argument->bytes > 0);
        require(!argument->buffer ||
                (expect_object("cl_mem", argument->buffer) &&
                 ((counted *)argument->buffer)->context == kernel->base.context));
        bytes += argument->bytes;
    }
    return RULE(bytes <= MAX_ARGUMENT_BYTES, "%s has %zu bytes of arguments", kernel->name, bytes);
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint rank,
                              const size_t *offset, const size_t *global, const size_t *local,
                              cl_uint waits, const cl_event *list, cl_event *event)
{
    BEGIN;
    require(expect_object("cl_kernel", kernel) && rank == 1 && !offset &&
            ((counted *)queue)->context == kernel->base.context);
    const opencl_gpu *gpu = kernel->base.context->gpu;
    const bool valid =
        expect_arguments(kernel) &&
        RULE(*local - 1 < gpu->kernel_limit && *local <= gpu->group_limit && *global > 0 &&
                 *global % *local == 0,
             "%s has %zu items in groups of %zu", kernel->name, *global, *local) &&
        RULE(local_bytes_of(kernel) <= gpu->local_kib << 10, "%s takes %zu bytes of local memory",
             kernel->name, local_bytes_of(kernel));
    bool has_buffers = false;
    for (cl_uint i = 0; i < kernel->argument_count; i++)
        has_buffers = has_buffers || kernel->arguments[i].buffer;
    ++*(has_buffers ? &machine.launches : &machine.rehearsed_launches);
    machine.last_launch_device = (int)(gpu - machine.opencl);
    return valid ? enqueue(queue, waits, list, event) : CL_INVALID_WORK_GROUP_SIZE;
}
