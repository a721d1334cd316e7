#include "core/platform.h"

#include <stdlib.h>
#include <string.h>

#ifndef _WIN32 /* -------------------------------------------------------------------------------- \
                */

#include <dlfcn.h>
#include <unistd.h>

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
