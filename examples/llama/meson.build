jansson = dependency('jansson', required: false, include_type: 'system')
if not jansson.found() or not cc.has_header('sys/mman.h')
  message('The Llama example needs Jansson and mmap, and is left out')
  subdir_done()
endif

llama = executable(
  'llama',
  'config.c',
  'decoder.c',
  'main.c',
  'model.c',
  'safetensors.c',
  dependencies: [normfuse_dep, m_dep, jansson],
)
