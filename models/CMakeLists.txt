zerod_library(zerod_model_spec SOURCES spec/architectures.cc spec/family_configs.cc
  spec/lora_layout.cc spec/model_spec.cc spec/parameters.cc spec/rope_config.cc DEPS zerod_core)

zerod_library(zerod_models HEADERS torch
  SOURCES lm/attention.cc lm/block.cc lm/causal_lm.cc lm/layers.cc lm/random_weights.cc
    lm/vocabulary.cc
  DEPS zerod_engine zerod_model_spec)

zerod_library(zerod_model_folder
  SOURCES hf/added_tokens.cc hf/base_weights.cc hf/export_adapter.cc hf/export_checkpoint.cc
    hf/export_model.cc hf/export_transformers.cc hf/folder_layout.cc hf/job_files.cc
    hf/four_bit_weight.cc hf/model_folder.cc hf/peft_adapter.cc hf/transformers.cc hf/weights_digest.cc
  DEPS zerod_checkpoint zerod_host zerod_model_spec absl::flat_hash_map)

if(ZEROD_ENGINE_ONLY)
  return()
endif()

find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
zerod_library(zerod_hub
  SOURCES hf/hub.cc hf/hub_client.cc hf/hub_settings.cc
  DEPS zerod_model_folder absl::time CURL::libcurl OpenSSL::Crypto)
