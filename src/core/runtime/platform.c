#include "core/runtime/platform.h"

#include <stdlib.h>
#include <string.h>

#ifndef _WIN32 /* -------------------------------------------------------------------------------- \
                */

#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

void *nf_aligned_alloc(size_t alignment, size_t bytes)
{
    void *memory;
    return posix_memalign(&memory, alignment, bytes) == 0 ? memory : NULL;
}

void nf_aligned_free(void *memory)
{
    free(memory);
}

void *nf_library_open(const char *file)
{
    return dlopen(file, RTLD_NOW | RTLD_LOCAL);
}

const char *nf_library_error(void)
{
    return dlerror();
}

void *nf_library_symbol(void *library, const char *name)
{
    return dlsym(library, name);
}

void nf_library_close(void *library)
{
    dlclose(library);
}

FILE *nf_open_system_file(const char *path)
{
    return fopen(path, "re");
}

/* A futex call has the kernel compare the byte's word, or atomically OR it with 0, and gives EFAULT
 * where the program would crash. It is asked to wake nobody. */
static bool can_access(const char *byte, bool writes)
{
#ifdef __linux__
    uint32_t unused = 0;
    const uintptr_t word = (uintptr_t)byte / sizeof unused * sizeof unused;
    const long result =
        writes ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word,
                         FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0))
               : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, &unused, 0);
    return result >= 0 || errno != EFAULT;
#else
    (void)byte, (void)writes;
    return true;
#endif
}

int64_t nf_online_cpus(void)
{
    return sysconf(_SC_NPROCESSORS_ONLN);
}

uint64_t nf_physical_memory_bytes(void)
{
    const long pages = sysconf(_SC_PHYS_PAGES), page_bytes = sysconf(_SC_PAGESIZE);
    return pages > 0 && page_bytes > 0 ? (uint64_t)pages * (uint64_t)page_bytes : 0;
}

#else /* ----------------------------------------------------------------------------------------  \
       */

#include <malloc.h>
#include <windows.h>

static _Thread_local char library_error[128];

void *nf_aligned_alloc(size_t alignment, size_t bytes)
{
    return _aligned_malloc(bytes, alignment);
}

void nf_aligned_free(void *memory)
{
    _aligned_free(memory);
}

static const char *dll_name(const char *file)
{
    static const char *const names[][2] = {
        {"libcuda.so.1", "nvcuda.dll"},
        {"libcublasLt.so.12", "cublasLt64_12.dll"},
        {"libcublasLt.so.13", "cublasLt64_13.dll"},
        {"libOpenCL.so.1", "OpenCL.dll"},
        {"libclblast.so.1", "clblast.dll"},
        {"libopenblas.so.0", "libopenblas.dll"},
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (strcmp(file, names[i][0]) == 0)
            return names[i][1];
    }
    return file;
}

/* The flag leaves out the current folder, where anyone could have put a DLL. */
void *nf_library_open(const char *file)
{
    HMODULE library = LoadLibraryExA(dll_name(file), NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    if (!library) {
        const DWORD code = GetLastError();
        snprintf(library_error, sizeof library_error, "%s can't be loaded: Windows error %lu",
                 dll_name(file), code);
    }
    return library;
}

const char *nf_library_error(void)
{
    return library_error;
}

void *nf_library_symbol(void *library, const char *name)
{
    return (void *)GetProcAddress(library, name);
}

void nf_library_close(void *library)
{
    FreeLibrary(library);
}

FILE *nf_open_system_file(const char *path)
{
    (void)path;
    return NULL;
}

static bool can_access(const char *byte, bool writes)
{
    const DWORD writable =
        PAGE_READWRITE | PAGE_WRITECOPY | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY;
    const DWORD readable = writable | PAGE_READONLY | PAGE_EXECUTE_READ;
    MEMORY_BASIC_INFORMATION region;
    return VirtualQuery(byte, &region, sizeof region) != 0 && region.State == MEM_COMMIT &&
           (region.Protect & (writes ? writable : readable)) != 0;
}

int64_t nf_online_cpus(void)
{
    return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

uint64_t nf_physical_memory_bytes(void)
{
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? status.ullTotalPhys : 0;
}

#endif

const char *nf_trusted_variable(const char *name)
{
#ifdef __linux__
    return secure_getenv(name);
#else
    return getenv(name);
#endif
}

static bool can_access_ends(const char *array, size_t bytes, bool writes)
{
    enum { SMALLEST_PAGE = 4096 };
    const bool in_one_page = (uintptr_t)array % SMALLEST_PAGE + bytes <= SMALLEST_PAGE;
    return bytes == 0 ||
           (can_access(array, writes) && (in_one_page || can_access(array + bytes - 1, writes)));
}

bool nf_host_can_read(const void *array, size_t bytes)
{
    return can_access_ends(array, bytes, false);
}

bool nf_host_can_write(void *array, size_t bytes)
{
    return can_access_ends(array, bytes, true);
}
