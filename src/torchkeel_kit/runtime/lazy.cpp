// Loads LAZY libraries. keel_add_library compiles this into each library that may call one.
#include <dlfcn.h>
#include <keel/lazy.h>
#include <link.h>
#include <pthread.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>

namespace keel::lazy {
namespace {

std::mutex loading;

// A fork waits for a load that another thread has begun. The child would otherwise inherit a
// locked mutex and half a library.
[[maybe_unused]] const int fork_guard =
    pthread_atfork([] { loading.lock(); }, [] { loading.unlock(); }, [] { loading.unlock(); });

// Found as the caller loads: a relative path would mean another folder after a chdir.
const std::string own_folder = [] {
  Dl_info info{};
  if (dladdr(&loading, &info) == 0) return std::string();
  const std::unique_ptr<char, void (*)(void*)> real(realpath(info.dli_fname, nullptr), std::free);
  const std::string path = real ? real.get() : info.dli_fname;
  return path.substr(0, path.rfind('/'));
}();

// Why the file must not be loaded, if it mustn't. One that was cut short would raise SIGBUS.
const char* damage(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) return errno == ENOENT ? "it is missing" : std::strerror(errno);
  auto read = [&](uint64_t offset, auto& into) {
    return std::fseek(file.get(), offset, SEEK_SET) == 0 &&
           std::fread(&into, sizeof(into), 1, file.get()) == 1;
  };
  auto reaches = [&](uint64_t end) {
    char last;
    return end == 0 || read(end - 1, last);
  };

  ElfW(Ehdr) header;
  if (!read(0, header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
    return "it is not a shared library";
  }
  bool whole = reaches(header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize);
  for (int i = 0; whole && i < header.e_phnum; ++i) {
    ElfW(Phdr) segment;
    whole = read(header.e_phoff + i * sizeof(segment), segment) &&
            reaches(segment.p_offset + segment.p_filesz);
  }
  return whole ? nullptr : "it is cut short";
}

// Why the table is not the one that the caller was compiled for. Empty if it is.
std::string mismatch(const Library& library, const Table* table, uint32_t version, uint32_t bytes) {
  if (table == nullptr) return concat("it lacks the symbol ", library.symbol);
  if (table->format != Table::kFormat) return concat("its table has format ", table->format);
  if (std::strcmp(table->build, library.build) != 0) return concat("it is from ", table->build);
  if (table->version == version && table->bytes == bytes) return "";
  auto describe = [](uint32_t v, uint32_t b) {
    return concat("version ", v, " with ", b / sizeof(void*), " functions");
  };
  return concat("its table is ", describe(table->version, table->bytes), ", not ",
                describe(version, bytes));
}

}  // namespace

std::string path_of(const Library& library) {
  return *library.file == '\0' ? "" : concat(own_folder, "/", library.file);
}

const Table* load(Library& library, uint32_t version, uint32_t bytes) {
  const std::lock_guard lock(loading);
  if (const Table* table = library.table.load(std::memory_order_acquire)) return table;

  const std::string path = path_of(library);
  auto refuse = [&](std::string_view reason) {
    fail(kUnsupported, path, " can't be loaded: ", reason, ". Reinstall ", library.build, ".");
  };
  if (const char* reason = damage(path)) refuse(reason);
  // RTLD_NOW: a symbol that the library lacks is an error here, not an abort in the midst of a
  // call.
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) refuse(dlerror());
  const auto* table = static_cast<const Table*>(dlsym(handle, library.symbol));
  if (const std::string reason = mismatch(library, table, version, bytes); !reason.empty()) {
    dlclose(handle);
    refuse(reason);
  }
  library.table.store(table, std::memory_order_release);
  return table;
}

}  // namespace keel::lazy
