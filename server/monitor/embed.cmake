# cmake -DFILES=a;b -DOUT=page_files.cc -P embed.cmake writes the definition of PageFile().
set(source "#include \"server/monitor/page_files.h\"\n\n")
string(APPEND source "std::optional<std::string_view> zerod::PageFile(std::string_view name) {\n")
foreach(path IN LISTS FILES)
  cmake_path(GET path FILENAME name)
  file(READ ${path} content)
  string(APPEND source "  if (name == \"${name}\") return R\"zerod_page(${content})zerod_page\";\n")
endforeach()
file(WRITE ${OUT} "${source}  return std::nullopt;\n}\n")
