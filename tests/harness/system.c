#include "harness/system.h"

#ifndef _WIN32

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

void set_variable(const char *name, const char *value)
{
    if (value)
        setenv(name, value, 1);
    else
        unsetenv(name);
}

size_t page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

char *map_fenced(size_t bytes, bool fences_are_readable)
{
    const int access = fences_are_readable ? PROT_READ : PROT_NONE;
    char *start = mmap(NULL, bytes + 2 * page_size(), access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page_size(), bytes, PROT_READ | PROT_WRITE) != 0)
        return NULL;
    return start;
}

void unmap_fenced(char *mapping, size_t bytes)
{
    munmap(mapping, bytes + 2 * page_size());
}

bool holds_in_child(bool (*check)(void *), void *argument)
{
    enum { SECONDS_UNTIL_DEADLOCK = 60 };
    const pid_t child = fork();
    if (child == 0) {
        alarm(SECONDS_UNTIL_DEADLOCK);
        _exit(check(argument) ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

#else

#include "harness/suite.h"

#include <windows.h>

void set_variable(const char *name, const char *value)
{
    _putenv_s(name, value ? value : "");
}

size_t page_size(void)
{
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwPageSize;
}

char *map_fenced(size_t bytes, bool fences_are_readable)
{
    DWORD access = fences_are_readable ? PAGE_READONLY : PAGE_NOACCESS;
    char *start = VirtualAlloc(NULL, bytes + 2 * page_size(), MEM_RESERVE | MEM_COMMIT, access);
    if (!start || (bytes && !VirtualProtect(start + page_size(), bytes, PAGE_READWRITE, &access)))
        return NULL;
    return start;
}

void unmap_fenced(char *mapping, size_t bytes)
{
    (void)bytes;
    VirtualFree(mapping, 0, MEM_RELEASE);
}

bool holds_in_child(bool (*check)(void *), void *argument)
{
    (void)check, (void)argument;
    end_skipped("Windows has no fork");
}

#endif
