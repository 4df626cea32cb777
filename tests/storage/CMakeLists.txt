zerod_test(checkpoint_test
  SOURCES checkpoint/checkpoint_test.cc checkpoint/crash_test.cc
  DEPS zerod_checkpoint)
