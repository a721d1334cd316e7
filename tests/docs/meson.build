if not meson.is_cross_build()
  test('docs', find_program('python3'), args: [files('samples.py'), cc.cmd_array()], timeout: 120)
endif
