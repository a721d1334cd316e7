#include "machines/fakes/fatbin.h"

#include "machines/machine.h"

#include <elf.h>
#include <zstd.h>

typedef struct fatbin_header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t bytes;
} fatbin_header;

typedef struct fatbin_entry {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t padded_bytes;
    uint32_t compressed_bytes, unused[2], architecture, name[2];
    uint64_t flags, reserved, bytes;
} fatbin_entry;

enum { KIND_PTX = 1, KIND_CUBIN = 2, FLAG_ZSTD = 0x8000, FLAG_ONE_ARCHITECTURE = 0x100000 };

/* An entry of a section .nv.info: a format, a name, and a 16-bit value or that many bytes. */
enum { FORMAT_BYTES = 4, LAUNCH_BOUND = 0x05, ARGUMENT = 0x17, REGISTERS = 0x2f };
enum { ARGUMENT_SIZE_SHIFT = 18 };

enum {
    WARP = 32,
    MAX_THREADS = 1024,
    QUARTER_REGISTERS = 16384, /* a multiprocessor has four such files, each for whole warps */
    REGISTER_UNIT = 8,
    RESERVED_SHARED_BYTES = 1024 /* which a cubin for 9.0 or later counts as the kernel's */
};

/* Each entry is unpacked once, since the tests open thousands of contexts. */
static const char *unpacked(const char *at, const fatbin_entry *entry)
{
    static struct {
        const char *at;
        char *elf;
    } known[256];
    size_t i = 0;
    while (known[i].at && known[i].at != at)
        require(++i < COUNT(known));
    if (known[i].at)
        return known[i].elf;
    if (!(entry->flags & FLAG_ZSTD))
        skip_in_child("the fake driver reads only fatbins compressed with zstd, as CUDA 13's are");
    known[i].at = at;
    known[i].elf = malloc(entry->bytes);
    require(ZSTD_decompress(known[i].elf, entry->bytes, at + entry->header_bytes,
                            entry->compressed_bytes) == entry->bytes);
    return known[i].elf;
}

static bool runs_on(const fatbin_entry *entry, int capability)
{
    const int architecture = (int)entry->architecture;
    const bool is_jetson = capability == 87 || capability == 110; /* these take only their own */
    if (entry->flags & FLAG_ONE_ARCHITECTURE || (is_jetson && entry->kind != KIND_PTX))
        return architecture == capability;
    return architecture <= capability &&
           (entry->kind == KIND_PTX || architecture / 10 == capability / 10);
}

/* The last entry of this kind that runs on the GPU, which is the newest; or NULL. */
static const char *find_entry(const char *fatbin, int kind, int capability, fatbin_entry *found)
{
    fatbin_header header;
    memcpy(&header, fatbin, sizeof header);
    require(header.magic == 0xba55ed50);
    const char *at = fatbin + header.header_bytes, *end = at + header.bytes, *best = NULL;
    for (fatbin_entry entry; at < end; at += entry.header_bytes + entry.padded_bytes) {
        memcpy(&entry, at, sizeof entry);
        if (entry.kind == kind && runs_on(&entry, capability)) {
            *found = entry;
            best = at;
        }
    }
    return best;
}

bool find_cubin(const void *fatbin, int capability, cubin *found)
{
    fatbin_entry ptx, code;
    const bool has_ptx = find_entry(fatbin, KIND_PTX, capability, &ptx) != NULL;
    const char *at = find_entry(fatbin, KIND_CUBIN, capability, &code);
    const bool stands_for_ptx = !at && has_ptx;
    if (stands_for_ptx)
        at = find_entry(fatbin, KIND_CUBIN, (int)ptx.architecture, &code);
    if (at)
        *found = (cubin){unpacked(at, &code), (int)code.architecture,
                         (int)(has_ptx ? ptx.architecture : code.architecture), stands_for_ptx};
    return at != NULL;
}

size_t compiled_bytes(const void *image)
{
    const Elf64_Ehdr *elf = image;
    if (memcmp(image, ELFMAG, SELFMAG) != 0)
        return strncmp(image, FAKE_CUBIN_MAGIC, sizeof FAKE_CUBIN_MAGIC) == 0 ? sizeof(fake_cubin)
                                                                              : 0;
    return elf->e_shoff + elf->e_shnum * sizeof(Elf64_Shdr);
}

static const Elf64_Shdr *find_section(const char *elf, const char *prefix, const char *name)
{
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)elf;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(elf + header->e_shoff);
    const char *names = elf + sections[header->e_shstrndx].sh_offset;
    for (int i = 0; i < header->e_shnum; i++) {
        const char *full = names + sections[i].sh_name;
        if (strncmp(full, prefix, strlen(prefix)) == 0 && strcmp(full + strlen(prefix), name) == 0)
            return &sections[i];
    }
    return NULL;
}

/* The attribute's words, or NULL. With a `symbol`, those that begin with it. */
static const uint32_t *attribute(const char *elf, const Elf64_Shdr *info, int name, uint32_t symbol)
{
    const uint8_t *at = (const uint8_t *)elf + info->sh_offset, *end = at + info->sh_size;
    for (; at < end; at += 4 + (at[0] == FORMAT_BYTES ? at[2] | at[3] << 8 : 0)) {
        const uint32_t *words = (const uint32_t *)(at + 4);
        if (at[1] == name && (!symbol || words[0] == symbol))
            return words;
    }
    return NULL;
}

bool find_kernel(const cubin *code, const char *name, kernel_limits *found)
{
    const char *elf = code->elf;
    if (memcmp(elf, ELFMAG, SELFMAG) != 0) {
        const fake_cubin *fake = (const fake_cubin *)elf;
        *found = (kernel_limits){.name = fake->name, .max_threads = MAX_THREADS};
        return strcmp(fake->name, name) == 0 && fake->architecture == code->architecture;
    }
    const Elf64_Shdr *text = find_section(elf, ".text.", name);
    const Elf64_Shdr *info = find_section(elf, ".nv.info.", name);
    const Elf64_Shdr *shared = find_section(elf, ".nv.shared.", name);
    if (!text || !info)
        return false;
    const uint32_t symbol = text->sh_info & 0xffffff;
    const uint32_t *registers =
        attribute(elf, find_section(elf, ".nv.info", ""), REGISTERS, symbol);
    const uint32_t *argument = attribute(elf, info, ARGUMENT, 0);
    const uint32_t *stated = attribute(elf, info, LAUNCH_BOUND, 0);
    require(registers && argument && (uint16_t)argument[1] == 0 /* it is the only one */);
    const int taken = ((int)registers[1] + REGISTER_UNIT - 1) / REGISTER_UNIT * REGISTER_UNIT;
    const int fitting = 4 * (QUARTER_REGISTERS / (taken * WARP)) * WARP;
    const int bound = stated ? (int)stated[0] : MAX_THREADS;
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)elf;
    const Elf64_Shdr *names = (const Elf64_Shdr *)(elf + header->e_shoff) + header->e_shstrndx;
    const char *kept_name = elf + names->sh_offset + text->sh_name + strlen(".text.");
    const int reserved = code->architecture >= 90 ? RESERVED_SHARED_BYTES : 0;
    *found = (kernel_limits){kept_name, bound < fitting ? bound : fitting,
                             (int)(argument[2] >> ARGUMENT_SIZE_SHIFT),
                             shared && shared->sh_size ? (int)shared->sh_size - reserved : 0};
    return true;
}
