zerod_library(zerod_chat
  SOURCES answers.cc chat_template.cc messages.cc template_files.cc
  DEPS zerod_jinja zerod_tokenizer)
