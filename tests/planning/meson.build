planning = executable(
  'planning-test',
  'aliasing.c',
  'backward.c',
  'geometry.c',
  'recorder.c',
  'resources.c',
  dependencies: [cmocka_dep, normfuse_internal_dep],
)
test('planning', planning, timeout: 300)
test('planning-quick', planning, suite: ['quick', 'brief'], timeout: 600)
