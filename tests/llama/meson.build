# It needs only the standard library of the Python that runs Meson. An absent back end is a skip.
if is_variable('llama') and not meson.is_cross_build()
  foreach backend : ['opencl', 'cuda', 'cpu']
    foreach name, suites : {'': ['examples'], '-quick': ['quick', 'brief']}
      test(
        'llama-' + backend + name,
        find_program('python3'),
        args: ['-B', files('test_llama.py'), llama],
        env: {'NORMFUSE_BACKEND': backend},
        suite: suites,
        timeout: 600,
      )
    endforeach
  endforeach
endif
