/* Programs' binaries on disk, for a driver whose own cache is slow. A cache that can't be read or
 * written only costs time, so nothing here fails.
 *
 * A device has one file for each kernel, so an update of the driver or of the library replaces
 * entries and adds none. A file appears whole, by a rename. */
#include "backend_opencl/device.h"

#ifdef _WIN32
/* No driver there needs it. */
cl_program nf_opencl_load_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe)
{
    (void)device, (void)recipe;
    return NULL;
}

void nf_opencl_save_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe,
                            cl_program program)
{
    (void)device, (void)recipe, (void)program;
}
#else

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Far above any kernel's, and keeps a damaged size from taking the host's memory. */
enum { MAX_BINARY_BYTES = 64 << 20 };

/* The binary follows it. */
typedef struct entry {
    uint64_t key; /* of all that the binary was made from */
    uint64_t bytes, checksum;
} entry;

static const uint64_t empty_hash = 0xcbf29ce484222325U;

/* FNV-1a. */
static uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3U;
    return hash;
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    return hash_bytes(hash, text, strlen(text) + 1);
}

static uint64_t key_of(const nf_opencl_device *device, const nf_opencl_recipe *recipe)
{
    char driver[256];
    nf_opencl_text(device->id, CL_DRIVER_VERSION, driver, sizeof driver);
    const uint64_t hash = hash_text(hash_text(empty_hash, driver), device->gpu.base.info.features);
    return hash_text(hash_text(hash, recipe->options), recipe->source);
}

/* False if the cache is switched off, or has no place. */
static bool find_path(const nf_opencl_device *device, const char *symbol, char path[PATH_MAX])
{
    const char *own = secure_getenv("NORMFUSE_CACHE_DIR");
    const char *shared = secure_getenv("XDG_CACHE_HOME");
    const bool has_shared = shared && shared[0] == '/';
    const char *base = own ? own : has_shared ? shared : secure_getenv("HOME");
    const char *below = own ? "" : has_shared ? "/normfuse" : "/.cache/normfuse";
    return base && base[0] &&
           snprintf(path, PATH_MAX, "%s%s/%016" PRIx64 "-%s", base, below,
                    hash_text(empty_hash, device->gpu.base.info.name), symbol) < PATH_MAX;
}

/* NULL unless the file holds a whole binary with this key. */
static unsigned char *read_binary(FILE *file, uint64_t key, size_t *bytes)
{
    entry head;
    if (fread(&head, sizeof head, 1, file) != 1 || head.key != key || head.bytes == 0 ||
        head.bytes > MAX_BINARY_BYTES)
        return NULL;
    *bytes = (size_t)head.bytes;
    unsigned char *binary = calloc(*bytes, 1);
    if (binary != NULL && fread(binary, *bytes, 1, file) == 1 &&
        hash_bytes(empty_hash, binary, *bytes) == head.checksum)
        return binary;
    free(binary);
    return NULL;
}

cl_program nf_opencl_load_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe)
{
    char path[PATH_MAX];
    FILE *file = find_path(device, recipe->symbol, path) ? fopen(path, "rbe") : NULL;
    if (file == NULL)
        return NULL;
    size_t bytes = 0;
    unsigned char *binary = read_binary(file, key_of(device, recipe), &bytes);
    (void)fclose(file);
    if (binary == NULL)
        return NULL;
    cl_program program = nf_opencl.clCreateProgramWithBinary(
        device->context, 1, &device->id, &bytes, (const unsigned char **)&binary, NULL, NULL);
    free(binary);
    if (program == NULL || nf_opencl.clBuildProgram(program, 1, &device->id, recipe->options, NULL,
                                                    NULL) == CL_SUCCESS)
        return program;
    (void)nf_opencl.clReleaseProgram(program);
    return NULL;
}

static void make_folders_for(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')) != NULL;) {
        *slash = '\0';
        (void)mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

static void write_entry(const char *path, const entry *head, const unsigned char *binary)
{
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    (void)snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    make_folders_for(draft);
    const int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0)
        return;
    const bool written = write(file, head, sizeof *head) == (ssize_t)sizeof *head &&
                         write(file, binary, (size_t)head->bytes) == (ssize_t)head->bytes;
    if (close(file) != 0 || !written || rename(draft, path) != 0)
        (void)unlink(draft);
}

/* A program in a caller's context may have other devices, and is then not saved. */
void nf_opencl_save_program(const nf_opencl_device *device, const nf_opencl_recipe *recipe,
                            cl_program program)
{
    char path[PATH_MAX];
    size_t bytes = 0;
    if (!find_path(device, recipe->symbol, path) ||
        nf_opencl.clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof bytes, &bytes, NULL) !=
            CL_SUCCESS ||
        bytes == 0 || bytes > MAX_BINARY_BYTES)
        return;
    unsigned char *binary = calloc(bytes, 1);
    if (binary != NULL && nf_opencl.clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary,
                                                     &binary, NULL) == CL_SUCCESS) {
        const entry head = {key_of(device, recipe), bytes, hash_bytes(empty_hash, binary, bytes)};
        write_entry(path, &head, binary);
    }
    free(binary);
}

#endif
