/* An entry appears whole, by a rename, and repeats its key beside a checksum. Its modification time
 * is that of its last use. There are no locks: at worst, two processes write or remove the same
 * entry. */
#include "gpu/disk_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* FNV-1a of 128 bits, whose prime is 2^88 + 0x13b. */
static const nf_cache_key empty_hash = {0x6c62272e07bb0142U, 0x62b821756295c58dU};

static nf_cache_key hash_bytes(nf_cache_key hash, const void *data, size_t bytes)
{
    enum { PRIME_LOW = 0x13b, PRIME_SHIFT = 88 - 64 };
    for (size_t i = 0; i < bytes; i++) {
        const uint64_t low = hash.low ^ ((const unsigned char *)data)[i];
        const uint64_t carry =
            ((low >> 32) * PRIME_LOW + ((uint32_t)low * (uint64_t)PRIME_LOW >> 32)) >> 32;
        hash =
            (nf_cache_key){hash.high * PRIME_LOW + carry + (low << PRIME_SHIFT), low * PRIME_LOW};
    }
    return hash;
}

nf_cache_key nf_cache_key_of(const char *const *texts, size_t count)
{
    nf_cache_key key = hash_bytes(empty_hash, nf_version(), strlen(nf_version()) + 1);
    for (size_t i = 0; i < count; i++)
        key = hash_bytes(key, texts[i], strlen(texts[i]) + 1);
    return key;
}

#ifdef _WIN32

void nf_disk_cache_init(nf_disk_cache *cache)
{
    *cache = (nf_disk_cache){0};
}

void *nf_disk_cache_read(const nf_disk_cache *cache, nf_cache_key key, size_t *bytes)
{
    (void)cache, (void)key, (void)bytes;
    return NULL;
}

void nf_disk_cache_write(const nf_disk_cache *cache, nf_cache_key key, const void *data,
                         size_t bytes)
{
    (void)cache, (void)key, (void)data, (void)bytes;
}

nf_status nf_disk_cache_clear(const nf_disk_cache *cache, size_t *removed)
{
    (void)cache;
    *removed = 0;
    return NF_OK;
}

void nf_disk_cache_describe(const nf_disk_cache *cache, nf_text *text)
{
    (void)cache;
    nf_text_append(text, "none on Windows");
}

#else

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MIB = 1 << 20,
    DEFAULT_MIB = 256,
    MAX_ENTRY_BYTES = 64 * MIB, /* keeps a damaged file from taking the host's memory */
    BLOCK_BYTES = 4096,         /* a file takes whole blocks, which also bounds their number */
    KEY_DIGITS = 32,
};

#define SUFFIX ".nfc"
#define DRAFT_SUFFIX ".XXXXXX"
enum { NAME_BYTES = KEY_DIGITS + sizeof SUFFIX DRAFT_SUFFIX };

/* The entry's bytes follow it. */
typedef struct entry_header {
    nf_cache_key key, checksum;
} entry_header;

static uint64_t read_limit(void)
{
    const char *text = secure_getenv("NORMFUSE_CACHE_MIB");
    if (text == NULL || text[0] == '\0')
        return (uint64_t)DEFAULT_MIB * MIB;
    char *end = NULL;
    const long long mib = strtoll(text, &end, 10);
    if (end != text && *end == '\0' && mib >= 0 && mib <= INT32_MAX)
        return (uint64_t)mib * MIB;
    nf_log_line("NORMFUSE_CACHE_MIB is \"%.64s\", which is no size; using %d", text, DEFAULT_MIB);
    return (uint64_t)DEFAULT_MIB * MIB;
}

void nf_disk_cache_init(nf_disk_cache *cache)
{
    const char *own = secure_getenv("NORMFUSE_CACHE_DIR");
    const char *shared = secure_getenv("XDG_CACHE_HOME");
    const bool has_shared = shared && shared[0] == '/';
    const char *base = own ? own : has_shared ? shared : secure_getenv("HOME");
    const char *below = own ? "" : has_shared ? "/normfuse" : "/.cache/normfuse";
    cache->max_bytes = read_limit();
    if (base == NULL || base[0] == '\0' || cache->max_bytes == 0 ||
        snprintf(cache->folder, sizeof cache->folder, "%s%s", base, below) >= NF_CACHE_FOLDER_BYTES)
        cache->folder[0] = '\0';
}

/* A descriptor, or -1 with errno set. Another user's folder gives EPERM. */
static int open_folder(const nf_disk_cache *cache)
{
    struct stat status;
    const int folder = open(cache->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0 || (fstat(folder, &status) == 0 && status.st_uid == geteuid()))
        return folder;
    (void)close(folder);
    errno = EPERM;
    return -1;
}

static void name_entry(nf_cache_key key, char name[NAME_BYTES])
{
    (void)snprintf(name, NAME_BYTES, "%016" PRIx64 "%016" PRIx64 SUFFIX, key.high, key.low);
}

/* Reading -------------------------------------------------------------------------------------- */

/* Entries are code, so one that somebody else could have written is never read. */
static bool is_trusted(const struct stat *file)
{
    return S_ISREG(file->st_mode) && file->st_uid == geteuid() &&
           !(file->st_mode & (S_IWGRP | S_IWOTH));
}

static void *read_entry(int file, nf_cache_key key, size_t *bytes)
{
    struct stat status;
    entry_header header;
    if (fstat(file, &status) != 0 || !is_trusted(&status) ||
        status.st_size <= (off_t)sizeof header || status.st_size > MAX_ENTRY_BYTES ||
        read(file, &header, sizeof header) != (ssize_t)sizeof header)
        return NULL;
    *bytes = (size_t)status.st_size - sizeof header;
    void *data = malloc(*bytes);
    if (data != NULL && read(file, data, *bytes) == (ssize_t)*bytes) {
        const entry_header expected = {key, hash_bytes(empty_hash, data, *bytes)};
        if (memcmp(&header, &expected, sizeof header) == 0)
            return data;
    }
    free(data);
    return NULL;
}

void *nf_disk_cache_read(const nf_disk_cache *cache, nf_cache_key key, size_t *bytes)
{
    const int folder = cache->folder[0] ? open_folder(cache) : -1;
    if (folder < 0)
        return NULL;
    char name[NAME_BYTES];
    name_entry(key, name);
    /* Without O_NONBLOCK, opening a FIFO of this name would never return. */
    const int file = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    (void)close(folder);
    if (file < 0)
        return NULL;
    void *data = read_entry(file, key, bytes);
    if (data != NULL)
        (void)futimens(file, NULL);
    (void)close(file);
    return data;
}

/* The limit ------------------------------------------------------------------------------------ */

typedef struct listed_file {
    char name[NAME_BYTES];
    struct timespec used;
    uint64_t bytes;
} listed_file;

typedef struct listing {
    listed_file *files;
    size_t count, capacity;
    uint64_t bytes;
} listing;

static uint64_t in_whole_blocks(uint64_t bytes)
{
    return (bytes / BLOCK_BYTES + 1) * BLOCK_BYTES;
}

/* True of entries, and of drafts that a killed process left. Other files are never touched. */
static bool is_cache_file(const char *name)
{
    return strspn(name, "0123456789abcdef") == KEY_DIGITS && strlen(name) < NAME_BYTES &&
           strncmp(name + KEY_DIGITS, SUFFIX, strlen(SUFFIX)) == 0;
}

static bool add_file(listing *list, const char *name, const struct stat *status)
{
    if (list->count == list->capacity) {
        const size_t capacity = 2 * list->capacity + 64;
        listed_file *files = realloc(list->files, capacity * sizeof *files);
        if (files == NULL)
            return false;
        list->files = files;
        list->capacity = capacity;
    }
    listed_file *file = &list->files[list->count++];
    *file = (listed_file){.used = status->st_mtim, .bytes = in_whole_blocks(status->st_size)};
    memcpy(file->name, name, strlen(name));
    list->bytes += file->bytes;
    return true;
}

/* False if the list is incomplete. Either way the caller frees its files. */
static bool list_files(const nf_disk_cache *cache, listing *list)
{
    *list = (listing){0};
    DIR *folder = opendir(cache->folder);
    if (folder == NULL)
        return false;
    bool is_complete = true;
    for (const struct dirent *file; is_complete && (file = readdir(folder)) != NULL;) {
        struct stat status;
        if (is_cache_file(file->d_name) &&
            fstatat(dirfd(folder), file->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0)
            is_complete = add_file(list, file->d_name, &status);
    }
    (void)closedir(folder);
    return is_complete;
}

static int compare_last_use(const void *left, const void *right)
{
    const struct timespec a = ((const listed_file *)left)->used;
    const struct timespec b = ((const listed_file *)right)->used;
    if (a.tv_sec != b.tv_sec)
        return a.tv_sec < b.tv_sec ? -1 : 1;
    return (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

/* Whether `bytes` more now fit. */
static bool make_room(const nf_disk_cache *cache, int folder, uint64_t bytes)
{
    listing list;
    const bool is_listed = list_files(cache, &list);
    if (is_listed && list.count > 0 && list.bytes + bytes > cache->max_bytes) {
        qsort(list.files, list.count, sizeof *list.files, compare_last_use);
        for (size_t i = 0; i < list.count && list.bytes + bytes > cache->max_bytes; i++) {
            if (unlinkat(folder, list.files[i].name, 0) == 0 || errno == ENOENT)
                list.bytes -= list.files[i].bytes;
        }
    }
    free(list.files);
    return is_listed && list.bytes + bytes <= cache->max_bytes;
}

/* Writing -------------------------------------------------------------------------------------- */

static void make_folders(const nf_disk_cache *cache)
{
    char path[NF_CACHE_FOLDER_BYTES];
    memcpy(path, cache->folder, sizeof path);
    for (char *slash = path; (slash = strchr(slash + 1, '/')) != NULL;) {
        *slash = '\0';
        (void)mkdir(path, S_IRWXU);
        *slash = '/';
    }
    (void)mkdir(path, S_IRWXU);
}

static void write_entry(const nf_disk_cache *cache, int folder, nf_cache_key key, const void *data,
                        size_t bytes)
{
    char name[NAME_BYTES], draft[NF_CACHE_FOLDER_BYTES + NAME_BYTES + sizeof DRAFT_SUFFIX];
    name_entry(key, name);
    (void)snprintf(draft, sizeof draft, "%s/%s" DRAFT_SUFFIX, cache->folder, name);
    const int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0)
        return;
    const entry_header header = {key, hash_bytes(empty_hash, data, bytes)};
    const bool written = write(file, &header, sizeof header) == (ssize_t)sizeof header &&
                         write(file, data, bytes) == (ssize_t)bytes;
    if (close(file) != 0 || !written || renameat(AT_FDCWD, draft, folder, name) != 0)
        (void)unlink(draft);
}

void nf_disk_cache_write(const nf_disk_cache *cache, nf_cache_key key, const void *data,
                         size_t bytes)
{
    const uint64_t taken = in_whole_blocks(sizeof(entry_header) + bytes);
    if (cache->folder[0] == '\0' || bytes == 0 || taken > MAX_ENTRY_BYTES ||
        taken > cache->max_bytes)
        return;
    make_folders(cache);
    const int folder = open_folder(cache);
    if (folder < 0)
        return;
    if (make_room(cache, folder, taken))
        write_entry(cache, folder, key, data, bytes);
    (void)close(folder);
}

static const char *reason_of(int error)
{
    return error == EPERM ? "it belongs to another user" : strerror(error);
}

nf_status nf_disk_cache_clear(const nf_disk_cache *cache, size_t *removed)
{
    *removed = 0;
    const int folder = open_folder(cache);
    if (folder < 0 && errno == ENOENT)
        return NF_OK;
    listing list = {0};
    int error = folder >= 0 && list_files(cache, &list) ? 0 : errno;
    for (size_t i = 0; i < list.count; i++) {
        if (unlinkat(folder, list.files[i].name, 0) == 0)
            ++*removed;
        else if (errno != ENOENT)
            error = errno;
    }
    free(list.files);
    if (folder >= 0)
        (void)close(folder);
    if (error == 0)
        return NF_OK;
    return nf_fail(NF_ERROR_UNAVAILABLE, "cannot clear %s: %s", cache->folder, reason_of(error));
}

void nf_disk_cache_describe(const nf_disk_cache *cache, nf_text *text)
{
    if (cache->folder[0] == '\0') {
        nf_text_append(text, "none");
        return;
    }
    const int folder = open_folder(cache);
    if (folder < 0 && errno != ENOENT) {
        nf_text_append(text, "none (%s: %s)", cache->folder, reason_of(errno));
        return;
    }
    listing list;
    (void)list_files(cache, &list);
    free(list.files);
    const bool is_read_only = folder >= 0 && faccessat(folder, ".", W_OK, AT_EACCESS) != 0;
    nf_text_append(text, "%s (%zu %s, %.1f of %" PRIu64 " MiB%s)", cache->folder, list.count,
                   list.count == 1 ? "entry" : "entries", (double)list.bytes / MIB,
                   cache->max_bytes / MIB, is_read_only ? ", read-only" : "");
    if (folder >= 0)
        (void)close(folder);
}

#endif
