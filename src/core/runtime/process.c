#include "core/runtime/process.h"

#include "core/backend.h"
#include "core/runtime/platform.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#ifdef __linux__
#include <link.h>
#include <unistd.h>
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned generation; /* written only while a new child has one thread */

unsigned nf_process_generation(void)
{
    return generation;
}

bool nf_process_is_forked(void)
{
    return generation != 0;
}

void nf_process_lock(void)
{
    pthread_mutex_lock(&lock);
}

void nf_process_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

#ifndef _WIN32
static void enter_child(void)
{
    generation++;
    nf_process_unlock();
}

/* At load time, because the parent may start OpenMP's threads without ever calling us. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(nf_process_lock, nf_process_unlock, enter_child);
}
#endif

/* Forks before the library was loaded ---------------------------------------------------------- */

#ifdef __linux__
static FILE *open_process_file(pid_t process, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%ld/%s", (long)process, name);
    return nf_open_system_file(path);
}

/* Reads the start of a file and ends it with a zero. Gives its length, or 0 on any failure. */
static size_t read_process_file(pid_t process, const char *name, char *text, size_t capacity)
{
    FILE *file = open_process_file(process, name);
    const size_t length = file ? fread(text, 1, capacity - 1, file) : 0;
    if (file)
        fclose(file);
    text[length] = '\0';
    return length;
}

/* The kernel sets PF_FORKNOEXEC at a fork and clears it at an exec. The flags are the seventh field
 * after the program's name, which may itself hold spaces and parentheses. */
static bool is_marked_as_forked(void)
{
    enum { FLAGS_FIELD = 7, FORKED_WITHOUT_EXEC = 0x40 };
    char text[256];
    read_process_file(getpid(), "stat", text, sizeof text);
    const char *field = strrchr(text, ')');
    for (int i = 0; field && i < FLAGS_FIELD; i++)
        field = strchr(field + 1, ' ');
    return field && (strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC);
}

/* The auxiliary vector holds addresses that each exec draws at random, and that a fork keeps. */
static bool is_copy_of_parent(void)
{
    char own[512], parents[sizeof own];
    const size_t length = read_process_file(getpid(), "auxv", own, sizeof own);
    return length > 0 && read_process_file(getppid(), "auxv", parents, sizeof parents) == length &&
           memcmp(own, parents, length) == 0;
}

static bool parent_may_have_code_at(uintptr_t address)
{
    FILE *maps = open_process_file(getppid(), "maps");
    if (!maps)
        return true;
    bool found = false, starts_line = true, is_empty = true;
    for (char line[256]; !found && fgets(line, sizeof line, maps); is_empty = false) {
        char *rest; /* of "BEGIN-END r-xp ..." */
        const uintptr_t begin = strtoull(line, &rest, 16);
        if (starts_line && *rest == '-') {
            const uintptr_t end = strtoull(rest + 1, &rest, 16);
            found = begin <= address && address < end && strncmp(rest, " r-x", 4) == 0;
        }
        starts_line = strchr(line, '\n') != NULL;
    }
    fclose(maps);
    return found || is_empty;
}

enum { OTHER_IS_FIRST = 1, OWN_IS_FIRST };

/* For dl_iterate_phdr, which visits libraries in the order of their loading. */
static int find_first_loaded(struct dl_phdr_info *library, size_t size, void *other_code)
{
    (void)size;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        const uintptr_t begin = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type != PT_LOAD)
            continue;
        if ((uintptr_t)find_first_loaded - begin < segment->p_memsz)
            return OWN_IS_FIRST;
        if (*(const uintptr_t *)other_code - begin < segment->p_memsz)
            return OTHER_IS_FIRST;
    }
    return 0;
}

/* A server's worker that loads everything after its fork has inherited nothing, and only its parent
 * can show that. Where the parent is gone or can't be read, the answer is the cautious one. */
bool nf_process_may_have_inherited(uintptr_t code)
{
    if (dl_iterate_phdr(find_first_loaded, &code) == OWN_IS_FIRST)
        return false;
    return is_copy_of_parent() ? parent_may_have_code_at(code) : is_marked_as_forked();
}
#else
bool nf_process_may_have_inherited(uintptr_t code)
{
    (void)code;
    return false;
}
#endif
