zerod_tool(crosscheck_driver SOURCES driver.cc DEPS zerod_data zerod_host zerod_hub)
add_dependencies(crosscheck_driver zerod-parquet)
zerod_tool(logits_driver HEADERS torch SOURCES logits_driver.cc DEPS zerod_models zerod_model_folder)
zerod_tool(text_driver SOURCES text_driver.cc DEPS zerod_chat)
