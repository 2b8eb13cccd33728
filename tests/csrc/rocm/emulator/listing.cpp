// Reads llvm-objdump's listing of a code object.
#include <algorithm>
#include <sstream>

#include "wave.h"

namespace emulator {
namespace {

// Removes `before` and `after` if the word is between them.
bool unwrap(std::string& word, std::string_view before, std::string_view after = "") {
  if (!word.starts_with(before) || !word.ends_with(after)) return false;
  word = word.substr(before.size(), word.size() - before.size() - after.size());
  return true;
}

Operand operand_of(std::string word) {
  static const std::map<std::string, Operand> kNamed = {
      {"off", {}},
      {"vcc", {Operand::kScalar, kVcc, 2}},
      {"vcc_lo", {Operand::kScalar, kVcc}},
      {"vcc_hi", {Operand::kScalar, kVcc + 1}},
      {"exec", {Operand::kScalar, kExec, 2}},
      {"exec_lo", {Operand::kScalar, kExec}},
      {"exec_hi", {Operand::kScalar, kExec + 1}},
      {"src_shared_base", {Operand::kInteger, 0, 2, kSharedBase}},
      {"src_private_base", {Operand::kInteger, 0, 2, kPrivateBase}},
  };
  if (kNamed.contains(word)) return kNamed.at(word);
  Operand o;
  o.extends_sign = unwrap(word, "sext(", ")");
  o.negated = unwrap(word, "neg(", ")") || (!std::isdigit(word[1]) && unwrap(word, "-"));
  o.absolute = unwrap(word, "|", "|");
  const char file = word[0];
  if (file == 's' || file == 'v' || file == 'a') {
    word.erase(0, 1);
    const bool is_range = unwrap(word, "[", "]");
    o.kind = file == 's' ? Operand::kScalar : Operand::kVector;
    o.index = std::stoi(word) + (file == 'a' ? kFirstAccumulator : 0);
    if (is_range) o.count = std::stoi(word.substr(word.find(':') + 1)) - std::stoi(word) + 1;
  } else if (word.contains('.')) {
    o.kind = Operand::kReal, o.real = std::stod(word);
  } else {
    o.kind = word.starts_with("0x") ? Operand::kLiteral : Operand::kInteger;
    o.integer = std::stoull(word, nullptr, 0);
  }
  return o;
}

void select(Operand& o, std::string part) {
  if (part == "DWORD") return;
  o.bits = part.starts_with("BYTE") ? 8 : 16, o.shift = (part.back() - '0') * o.bits;
}

// A list such as [0,1,1], as bits.
int flags_of(const std::string& list) {
  int flags = 0;
  for (size_t at = 1; at < list.size(); at += 2) flags |= (list[at] - '0') << at / 2;
  return flags;
}

void modify(Instruction& i, const std::string& name, const std::string& value) {
  auto number = [&] { return std::stoi(value, nullptr, 0); };
  auto from_lanes = [&](auto source) {
    for (int lane = 0; lane < kLanes; ++lane) i.source_lanes.push_back(source(lane));
  };
  // An instruction with a carry has it as its second operand.
  const int first_source = i.text.contains("_co_") ? 2 : 1;
  const bool is_default = value == "UNUSED_PAD" || (name.ends_with("_mask") && value == "0xf");
  // clang-format off
  if (name == "offset") i.offset = number();
  else if (name == "offset0") i.offset0 = number();
  else if (name == "offset1") i.offset1 = number();
  else if (name == "op_sel") i.op_sel = flags_of(value);
  else if (name == "op_sel_hi") i.op_sel_hi = flags_of(value);
  else if (name == "neg_lo") i.neg_lo = flags_of(value);
  else if (name == "neg_hi") i.neg_hi = flags_of(value);
  else if (name == "dst_sel") select(i.at[0], value);
  else if (name == "src0_sel") select(i.at[first_source], value);
  else if (name == "src1_sel") select(i.at[first_source + 1], value);
  else if (name == "row_shl") from_lanes([&](int l) { return l % 16 + number() < 16 ? l + number() : -1; });
  else if (name == "wave_shl") from_lanes([](int l) { return l + 1 < kLanes ? l + 1 : -1; });
  else if (name == "row_mirror") from_lanes([](int l) { return l ^ 15; });
  else if (name != "bound_ctrl" && !is_default) throw std::invalid_argument(name);
  // clang-format on
}

void decode(Instruction& i, const Table& table) {
  std::istringstream words(i.text);
  std::string word;
  words >> word;
  for (const char* encoding : {"_e32", "_e64", "_sdwa", "_dpp"}) unwrap(word, "", encoding);
  i.action = table.at(i.text.ends_with(" clamp") ? word + " clamp" : word);
  if (word == "s_waitcnt") return;
  for (bool more = true; more && words >> word;) {
    more = unwrap(word, "", ",");
    i.at.push_back(operand_of(word));
  }
  while (words >> word) {
    const size_t colon = std::min(word.find(':'), word.size());
    if (word == "clamp") continue;
    modify(i, word.substr(0, colon), word.substr(std::min(colon + 1, word.size())));
  }
}

}  // namespace

// `image` is the code object as a loader would lay it out, and must outlive the program.
extern "C" Program* emulator_read(const char* listing, char* image) {
  Table table;
  add_scalar(table), add_vector(table), add_matrix(table), add_memory(table);
  auto* program = new Program{image};
  std::istringstream lines(listing);
  for (std::string line; std::getline(lines, line);) {
    const size_t comment = line.find("//");
    if (!line.starts_with('\t') || comment == line.npos) continue;
    Instruction i{line.substr(1, line.find_last_not_of(' ', comment - 1))};
    i.address = std::stoull(line.substr(comment + 2), nullptr, 16);
    try {
      decode(i, table);
    } catch (const std::logic_error&) {
      i.action = ACTION {
        throw std::runtime_error("the emulator does not know this instruction");
      };
    }
    program->index_of[i.address] = program->code.size();
    program->code.push_back(std::move(i));
  }
  return program;
}

}  // namespace emulator
