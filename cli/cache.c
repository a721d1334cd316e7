/* normfuse cache: shows the kernel cache, or clears it. It opens no device. */
#include "command.h"

#include "gpu/disk_cache.h"

int command_cache(const command_options *options)
{
    nf_disk_cache cache;
    nf_disk_cache_init(&cache);
    if (options->clear) {
        size_t removed;
        if (nf_disk_cache_clear(&cache, &removed) != NF_OK) {
            fprintf(stderr, "normfuse: %s\n", nf_last_error());
            return EXIT_FAILURE;
        }
        printf("removed %zu %s\n", removed, removed == 1 ? "entry" : "entries");
    }
    char words[2 * NF_CACHE_FOLDER_BYTES];
    nf_disk_cache_describe(&cache, &(nf_text){words, sizeof words, 0});
    printf("kernel cache: %s\nOnly CUDA and Mesa's rusticl fill it.\n", words);
    return EXIT_SUCCESS;
}
