#include "core/runtime/replay.h"
#include "gpu/gpu.h"

#include <stdio.h>
#include <stdlib.h>

/* Gives the key's kernel, or else NULL and the empty slot where it would go. */
static nf_keyed_kernel *find(nf_provider *provider, const nf_key *key, size_t *slot)
{
    for (*slot = nf_hash_key(key) % NF_PROVIDER_SLOTS;; *slot = (*slot + 1) % NF_PROVIDER_SLOTS) {
        nf_keyed_kernel *kernel = atomic_load(&provider->slots[*slot]);
        if (kernel == NULL || nf_keys_are_equal(&kernel->key, key))
            return kernel;
    }
}

static nf_keyed_kernel *make_kernel(const nf_key *key, const char *listed, bool is_built_in)
{
    nf_keyed_kernel *kernel = calloc(1, sizeof *kernel);
    if (kernel == NULL)
        return NULL;
    kernel->key = *key;
    kernel->is_listed = listed != NULL;
    kernel->is_built_in = is_built_in;
    if (listed)
        (void)snprintf(kernel->name, sizeof kernel->name, "%s", listed);
    else
        (void)snprintf(kernel->name, sizeof kernel->name, "nf_%s_%d_%08x", nf_body_name(key->body),
                       key->vector, (unsigned)(nf_hash_key(key) >> 32));
    pthread_mutex_init(&kernel->lock, NULL);
    return kernel;
}

static void free_kernel(nf_gpu_device *device, nf_keyed_kernel *kernel)
{
    device->driver->release_keyed(device, kernel);
    pthread_mutex_destroy(&kernel->lock);
    free(kernel);
}

/* Notes a run of a key that has no kernel, and tells whether it has run before. */
static bool recurs(nf_provider *provider, const nf_key *key)
{
    const uint32_t hash = (uint32_t)nf_hash_key(key) | 1;
    for (int i = 0; i < NF_RECENT_KEYS; i++) {
        if (provider->recent[i] == hash)
            return true;
    }
    provider->recent[provider->next_recent++ % NF_RECENT_KEYS] = hash;
    return false;
}

typedef struct request {
    nf_gpu_device *device;
    const nf_key *key;
    const char *listed; /* the key's name in built_in.h */
    nf_effort effort;
    const char *why_not; /* unless the kernel has a reason of its own */
    bool takes_built_in;
} request;

static nf_status choose_effort(nf_queue *queue, nf_purpose purpose, request *r)
{
    const nf_gpu_driver *driver = r->device->driver;
    bool waits =
        !driver->find_compiler || r->device->compile == NF_COMPILE_ALWAYS || queue->is_preparing;
    /* A graph would keep the interpreter for good. */
    if (!waits && purpose == NF_TO_RUN)
        NF_TRY(driver->is_capturing(queue, &waits));
    r->effort = waits                  ? NF_EFFORT_WAIT
                : purpose == NF_TO_RUN ? NF_EFFORT_BACKGROUND
                                       : NF_EFFORT_CACHE;
    return NF_OK;
}

/* Under the provider's lock. A key that may never come again takes no place in the table, unless
 * the disk cache has its kernel. */
static nf_keyed_kernel *add(request *r, bool is_built_in)
{
    nf_provider *provider = &r->device->provider;
    size_t slot = 0;
    nf_keyed_kernel *kernel = find(provider, r->key, &slot);
    if (kernel != NULL)
        return kernel;
    if (!r->listed && provider->count >= NF_MAX_KEYED_KERNELS) {
        r->why_not = "the context has no room for more kernels";
        return NULL;
    }
    kernel = make_kernel(r->key, r->listed, is_built_in);
    if (kernel == NULL) {
        r->why_not = "no host memory for a kernel";
        return NULL;
    }
    const bool stays = is_built_in || r->effort == NF_EFFORT_WAIT ||
                       (r->effort == NF_EFFORT_BACKGROUND && recurs(provider, r->key));
    if (!stays) {
        if (r->device->driver->compile(r->device, kernel, NF_EFFORT_CACHE) != NF_KERNEL_READY) {
            free_kernel(r->device, kernel);
            return NULL;
        }
        atomic_store(&kernel->state, NF_KERNEL_READY);
    }
    provider->count++;
    atomic_store(&provider->slots[slot], kernel);
    return kernel;
}

/* A call that is not to wait passes by a kernel that another thread is working on. */
static nf_status advance(const request *r, nf_keyed_kernel *kernel)
{
    const nf_gpu_driver *driver = r->device->driver;
    if (kernel->is_built_in || r->effort == NF_EFFORT_WAIT)
        pthread_mutex_lock(&kernel->lock);
    else if (pthread_mutex_trylock(&kernel->lock) != 0)
        return NF_OK;
    nf_status status = NF_OK;
    int state = atomic_load(&kernel->state);
    if (state == NF_KERNEL_PENDING && kernel->is_built_in && driver->load_built_in) {
        status = driver->load_built_in(r->device, kernel);
        state = status == NF_OK && kernel->is_built_in ? NF_KERNEL_READY : NF_KERNEL_PENDING;
    } else if (state == NF_KERNEL_PENDING && !r->takes_built_in) {
        state = driver->compile(r->device, kernel, r->effort);
    }
    atomic_store(&kernel->state, state);
    pthread_mutex_unlock(&kernel->lock);
    return status;
}

/* For a key that is new, or whose kernel is pending. */
static nf_status obtain(nf_queue *queue, nf_purpose purpose, request *r, nf_keyed_kernel **kernel)
{
    nf_gpu_device *device = r->device;
    r->listed = nf_built_in_name(r->key);
    const bool is_built_in = r->takes_built_in =
        r->listed && device->driver->load_built_in && (!*kernel || (*kernel)->is_built_in);
    if (!is_built_in && device->compile == NF_COMPILE_NEVER) {
        r->why_not = "compile is \"never\"";
        return NF_OK;
    }
    if (!is_built_in)
        NF_TRY(choose_effort(queue, purpose, r));
    if (*kernel == NULL) {
        pthread_mutex_lock(&device->provider.lock);
        *kernel = add(r, is_built_in);
        pthread_mutex_unlock(&device->provider.lock);
    }
    return *kernel ? advance(r, *kernel) : NF_OK;
}

static nf_status provide(nf_queue *queue, const nf_key *key, nf_purpose purpose,
                         nf_gpu_launch *launch)
{
    request r = {.device = nf_gpu_device_of(queue), .key = key};
    size_t slot = 0;
    nf_keyed_kernel *kernel = find(&r.device->provider, key, &slot);
    if (kernel == NULL || atomic_load(&kernel->state) == NF_KERNEL_PENDING)
        NF_TRY(obtain(queue, purpose, &r, &kernel));
    if (kernel != NULL && r.takes_built_in && !kernel->is_built_in)
        NF_TRY(obtain(queue, purpose, &r, &kernel));

    const int state = kernel ? atomic_load(&kernel->state) : NF_KERNEL_PENDING;
    if (state == NF_KERNEL_PENDING && r.why_not == NULL)
        nf_abandon_recording(queue);
    if (state == NF_KERNEL_PENDING)
        launch->why_interpreted = r.why_not;
    else if (state == NF_KERNEL_FAILED)
        launch->why_interpreted = kernel->reason;
    else if (launch->threads > kernel->max_threads)
        launch->why_interpreted = "the compiled kernel allows only smaller blocks";
    else
        launch->keyed = kernel;
    return NF_OK;
}

/* Only keys of built_in.h run both with and without traits, so the table mostly answers this. */
static bool is_listed(nf_provider *provider, const nf_key *key)
{
    size_t slot = 0;
    const nf_keyed_kernel *kernel = find(provider, key, &slot);
    return kernel ? kernel->is_listed : nf_built_in_name(key) != NULL;
}

static bool is_ready(nf_provider *provider, const nf_key *key)
{
    size_t slot = 0;
    const nf_keyed_kernel *kernel = find(provider, key, &slot);
    return kernel && atomic_load(&kernel->state) == NF_KERNEL_READY;
}

/* A listed kernel has no traits. It is good enough for a small launch, and for a larger one it
 * stands in until that has its own. */
static nf_status provide_best(nf_queue *queue, const nf_key *key, nf_purpose purpose,
                              nf_gpu_launch *launch)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    if (key->traits == 0 || is_ready(&device->provider, key))
        return provide(queue, key, purpose, launch);
    nf_key plain = *key;
    plain.traits = 0;
    const bool has_stand_in = is_listed(&device->provider, &plain);
    if (!has_stand_in || !nf_is_small_launch(device, launch))
        NF_TRY(provide(queue, key, purpose, launch));
    return has_stand_in && !launch->keyed ? provide(queue, &plain, purpose, launch) : NF_OK;
}

nf_status nf_provide_kernel(nf_queue *queue, const nf_key *key, nf_purpose purpose,
                            nf_gpu_launch *launch)
{
    nf_gpu_device *device = nf_gpu_device_of(queue);
    NF_TRY(provide_best(queue, key, purpose, launch));
    if (launch->keyed || device->driver->load_interpreter == NULL)
        return NF_OK;
    return device->driver->load_interpreter(device, launch->kernel);
}

void nf_open_provider(nf_gpu_device *device)
{
    pthread_mutex_init(&device->provider.lock, NULL);
}

void nf_close_provider(nf_gpu_device *device)
{
    for (size_t slot = 0; slot < NF_PROVIDER_SLOTS; slot++) {
        nf_keyed_kernel *kernel = atomic_load(&device->provider.slots[slot]);
        if (kernel != NULL)
            free_kernel(device, kernel);
    }
    pthread_mutex_destroy(&device->provider.lock);
}
