call_sources = ['arena.c', 'call.c', 'checks.c', 'special.c']

# Each target's sources, and how many seeded inputs its test has.
fuzz_targets = {
  'run': [['run.c', call_sources], 10000],
  'backward': [['backward.c', call_sources], 10000],
  'preference': [['preference.c'], 20000],
}

# scripts/fuzz sets this flag.
with_libfuzzer = '-fsanitize=fuzzer-no-link' in get_option('c_args')

foreach name, target : fuzz_targets
  fuzzer = executable(
    'fuzz-' + name,
    target[0],
    'outcomes.c',
    with_libfuzzer ? [] : 'seeded.c',
    link_args: with_libfuzzer ? '-fsanitize=fuzzer' : [],
    dependencies: [normfuse_internal_dep, reference_dep],
  )
  if not with_libfuzzer
    test('fuzz-' + name, fuzzer, args: target[1].to_string(), timeout: 300)
    test('fuzz-@0@-quick'.format(name), fuzzer, args: (target[1] / 10).to_string(), suite: ['quick', 'brief'], timeout: 600)
  endif
endforeach
