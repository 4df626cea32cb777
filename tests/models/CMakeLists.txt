zerod_torch_test(lm_test SOURCES lm/vocabulary_test.cc DEPS zerod_models)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

zerod_test(models_test
  SOURCES hf/export_test.cc hf/hub_test.cc hf/model_folder_test.cc spec/lora_layout_test.cc
    spec/model_spec_test.cc
  DEPS zerod_hub zerod_model_fixture zerod_test_process)
add_dependencies(models_test zerod)
