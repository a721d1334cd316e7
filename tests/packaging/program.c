/* A user's program, which scripts/test-packaging builds outside the checkout in every way. It
 * calls nothing from libm, so that a package file which forgets a dependency fails to link. */
#include <normfuse/normfuse.h>

#include <stdio.h>
#include <stdlib.h>

static void check(nf_status status)
{
    if (status != NF_OK) {
        fprintf(stderr, "%s\n", nf_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    float host_x[] = {40000, 40001, 40002, 40003}, host_y[4];
    const float want[] = {0, 0, 0.447212f, 1.341635f};

    nf_context *context;
    check(nf_context_create(NULL, &context));
    nf_stream *stream = nf_default_stream(context);
    nf_tensor x, y;
    check(nf_tensor_import(stream, host_x, NF_F32, 1, (int64_t[]){4}, &x));
    check(nf_tensor_alloc_like(context, NF_F32, &x, &y));
    const nf_step steps[] = {nf_layer_norm(nf_axis(-1), NULL, NULL, 1e-5f), nf_relu()};
    check(nf_run(stream, &x, steps, 2, &y));
    check(nf_download(stream, &y, host_y, sizeof host_y));
    nf_context_destroy(context);

    for (int i = 0; i < 4; i++) {
        if (!(host_y[i] > want[i] - 2e-5f && host_y[i] < want[i] + 2e-5f)) {
            fprintf(stderr, "element %d is %g, but should be %g\n", i, host_y[i], want[i]);
            return EXIT_FAILURE;
        }
    }
    printf("header %d.%d.%d, library %s\n", NF_VERSION_MAJOR, NF_VERSION_MINOR, NF_VERSION_PATCH,
           nf_version());
    return EXIT_SUCCESS;
}
