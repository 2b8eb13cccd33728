#include <ATen/AccumulateType.h>
#include <ATen/Parallel.h>
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <torch/extension.h>

using torch::Tensor;
using namespace torch::indexing;
using Tensors = std::vector<Tensor>;

namespace {

enum class Colour { kRed, kGreen = 5 };
enum Flag { kOne = 1, kTwo = 2 };
struct Point {
  float x, y;
};

int alive = 0;
struct Shape {
  Shape() { ++alive; }
  virtual ~Shape() { --alive; }
  virtual double area() const { return 0; }
  Point centre{1, 2};
};

struct Square : Shape {
  explicit Square(double side) : side(side) {}
  double area() const override { return side * side; }
  Square& grow(double by) { return side += by, *this; }
  double side;
};

struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

Tensor row_sums(const Tensor& x) {
  auto sums = torch::empty({x.size(0)}, x.options());
  AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "row_sums", [&] {
    auto from = x.accessor<scalar_t, 2>();
    at::parallel_for(0, x.size(0), 1, [&](int64_t begin, int64_t end) {
      for (const auto i : c10::irange(begin, end)) {
        at::acc_type<scalar_t, true> sum = 0, unused = 0;
        for (int64_t j = 0; j < from.size(1); ++j) sum += from[i][j];
        sums.data_ptr<scalar_t>()[i] = sum + unused;
      }
    });
  });
  return sums;
}

Tensors arithmetic(Tensor a, Tensor b) {
  Tensor c = a.clone();
  c += b, c *= 2, c -= 1;
  return {a + b,
          a - 1,
          2 - a,
          a * 0.5,
          a / b,
          7 / (b * 1.0),
          a % 2,
          -a,
          a > 1,
          2 >= a,
          (a == b) | (a < b),
          ~(a != b),
          a.add(b, 3),
          c};
}

Tensors with_numbers(Tensor a) {
  return {a * 3,
          a * 0.1,
          a / 3,
          a == 2,
          a < 2.5,
          a.remainder(-2),
          a.masked_fill(a > 0, 1.5),
          a.clone().mul_(300)};
}

Tensors factories(const Tensor& like) {
  const auto options = torch::TensorOptions().dtype(torch::kInt16).device(torch::kCPU);
  return {torch::zeros({2, 1}),
          torch::ones(2, options),
          torch::full({2}, 3),
          torch::full({2}, 0.5, like.options()),
          torch::full_like(like, true, torch::kBool),
          torch::arange(3),
          torch::arange(1, 2, 0.25, torch::dtype<double>()),
          torch::eye(2, torch::requires_grad()),
          torch::tensor({{1, 2}, {3, 4}}),
          torch::tensor(1.5),
          torch::tensor(std::vector<int>{1, 2}),
          at::tensor(std::vector<double>{1, 2}),
          like.new_zeros({1}).fill_(int64_t{1} << 20),
          torch::empty({1}, torch::kLong).fill_((int64_t{1} << 60) + 1),
          torch::empty({1}, torch::kByte).fill_(-1),
          torch::zeros({1, 2, 2, 3}).contiguous(at::MemoryFormat::ChannelsLast),
          like.to(torch::kHalf),
          like.to(options),
          like.to(like.device(), torch::kInt),
          like.toType(torch::kDouble).cpu()};
}

Tensors operators(Tensor x) {
  auto [sorted, order] = x.sort(1, true);
  Tensor out = torch::empty_like(x), maximum, place;
  at::mul_out(out, x, x);
  std::tie(maximum, place) = torch::max(x, 0);
  return {sorted,
          order,
          out,
          maximum,
          place,
          x.sum(),
          x.sum(0),
          x.sum({0, 1}, true),
          x.clamp(c10::nullopt, 2),
          torch::cat({x, x}, 1).chunk(2)[1],
          torch::einsum("ij,kj->ik", {x, x}),
          x.div(2, "floor"),
          torch::where(x > 2, x, 0),
          x.transpose(0, 1).view({-1, 2}),
          at::constant_pad_nd(x, {1, 0}, -1),
          x.slice(1, 1).masked_fill(x.narrow(1, 0, 2) > 1, 9),
          torch::softmax(x, -1)};
}

Tensors indexing(Tensor x) {
  Tensor y = x.clone();
  y[0][1] = 8;
  y[1] = x[0];
  y.index_put_({Slice(), -1}, 7);
  y[0] += 1;
  return {y, x.index({"...", None, Slice(1, None, 2)}), x.index({x > 2}), x.index({1, 0})};
}

std::string describe(const Tensor& x) {
  return c10::str(x.sizes(), x.strides(), x.dim(), x.numel(), x.storage_offset(), x.dtype(), " ",
                  x.scalar_type(), x.device(), x.get_device() + 0, x.is_contiguous(), x.is_cuda(),
                  x.element_size(), x.requires_grad(), x.is_floating_point(), x.layout(),
                  x.dtype() == torch::kFloat, x.is_same(x), x.is_alias_of(x.view(x.sizes())),
                  x.suggest_memory_format(), x.is_non_overlapping_and_dense(), x.toString());
}

void fail(const std::string& how, Tensor x) {
  TORCH_CHECK(how != "check", "sizes are ", x.sizes())
  TORCH_CHECK_VALUE(how != "value", "a bad value");
  TORCH_CHECK_INDEX(how != "index", "a bad index");
  TORCH_CHECK_TYPE(how != "type", "a bad type");
  if (how == "error") AT_ERROR("it is ", 3);
  if (how == "range") std::vector<int>().at(0);
  if (how == "invalid") throw std::invalid_argument("not valid");
  if (how == "key") throw py::key_error("no key");
  if (how == "own") throw Refusal("refused");
  if (how == "operator") x.view({7});
  if (how == "scalar operator") x.add(torch::ones({7}), 2);
  if (how == "dimension") x.size(5);
  if (how == "pointer") x.data_ptr<int>();
  if (how == "accessor") x.accessor<float, 3>();
  if (how == "select") x[9];
  if (how == "worker") {
    at::parallel_for(0, 8, 1, [](int64_t, int64_t end) { TORCH_CHECK(end < 8, "in a worker"); });
  }
}

// A Scalar operator in a thread of the extension's own, while the caller waits.
Tensor in_threads(Tensor x) {
#pragma omp parallel for num_threads(2)
  for (int i = 0; i < x.size(0); ++i) x[i].mul_(2);
  std::thread([&] { x.add_(1); }).join();
  return x;
}

int freed = 0;
Tensor borrowed() {
  auto release = [](void* data) { delete[] static_cast<float*>(data), ++freed; };
  return torch::from_blob(new float[4]{1, 2, 3, 4}, {2, 2}, release, torch::kFloat).t();
}

// Is right only if one thread at a time is inside.
int count(Tensor x) {
  static int calls = 0;
  const int before = calls;
  x.add(1).index({0});
  std::this_thread::yield();
  return calls = before + 1;
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  using namespace py::literals;
  m.doc() = "A sample.";
  m.attr("greeting") = GREETING;
  m.def("row_sums", &row_sums, "Sums each row.");
  m.def("arithmetic", arithmetic).def("factories", factories).def("operators", operators);
  m.def("indexing", indexing).def("describe", describe).def("fail", fail).def("count", count);
  m.def("in_threads", in_threads, py::call_guard<py::gil_scoped_release>());
  m.def("in_threads_with_gil", in_threads);
  m.def("with_numbers", with_numbers);
  m.def("borrowed", borrowed).def("freed", [] { return freed; });
  m.def("same", [](Tensor x) { return x; }).def("undefined", [] { return Tensor(); });
  m.def("double_in_place", [](Tensor& x) {
    for (int64_t i = 0; i < x.numel(); ++i) x.data_ptr<float>()[i] *= 2;
  });
  m.def("items",
        [](Tensor x) { return std::tuple(x.item<int>(), x.item<double>(), x.item().toBool()); });
  m.def("without_grad", [](Tensor x) {
    torch::NoGradGuard guard;
    return x * 2;
  });
  m.def("random", [](c10::optional<at::Generator> from) { return torch::rand({2}, from); });

  m.def(
      "keywords",
      [](int a, double b, std::optional<std::string> c, bool d) { return std::tuple(a, b, c, d); },
      py::arg("a"), "b"_a = 1.5, py::arg("c") = py::none(), py::kw_only(), "d"_a = false);
  m.def("rest", [](int first, py::args more, py::kwargs named) {
    return py::make_tuple(first, more, named);
  });
  m.def("which", [](double) { return "float"; }).def("which", [](int64_t) { return "int"; });
  m.def("which", [](const Tensor&) { return "tensor"; });
  m.def("byte", [](uint8_t value) { return value; }).def("flag", [](bool value) { return value; });
  m.def("strict", [](float value) { return value; }, py::arg("value").noconvert());
  m.def("sizes", [](at::IntArrayRef sizes) { return sizes.vec(); });
  m.def("nested",
        [](std::map<std::string, std::vector<std::pair<int, float>>> all) { return all; });
  m.def("optional", [](const c10::optional<Tensor>& x, std::array<int, 2> pair) {
    return std::pair(x, std::set<int>(pair.begin(), pair.end()));
  });
  m.def("kinds", [](at::ScalarType type, at::Device device) { return std::tuple(type, device); });
  m.def("bytes", [](const std::string& text) { return py::bytes(text + '\0'); });
  m.def("call", [](const std::function<int(int)>& back) { return back(2) + 1; });
  m.def("objects", [](py::dict given) {
    py::list found;
    for (auto item : given) found.append(py::str(item.first).attr("upper")());
    given["count"] = py::len(found);
    return py::module::import("builtins").attr("sorted")(found, "reverse"_a = true);
  });
  m.def("array", [](py::array_t<float, py::array::c_style | py::array::forcecast> from) {
    py::array_t<int> made({from.shape(0), py::ssize_t{2}});
    auto to = made.mutable_unchecked<2>();
    for (int i = 0; i < from.size(); ++i) to(i, 0) = i, to(i, 1) = from.data()[i];
    return made;
  });
  m.def_submodule("inner").def("one", [] { return 1; });

  py::register_exception<Refusal>(m, "Refusal");
  py::enum_<Colour>(m, "Colour").value("RED", Colour::kRed).value("GREEN", Colour::kGreen);
  py::enum_<Flag>(m, "Flag", py::arithmetic())
      .value("ONE", kOne)
      .value("TWO", kTwo)
      .export_values();
  m.def("colour", [](Colour colour) { return colour; }, "colour"_a = Colour::kGreen);
  py::class_<Point>(m, "Point")
      .def(py::init<float, float>(), "x"_a, "y"_a = 0)
      .def_readwrite("x", &Point::x)
      .def_readonly("y", &Point::y)
      .def(py::pickle([](const Point& p) { return py::make_tuple(p.x, p.y); },
                      [](py::tuple t) { return Point{t[0].cast<float>(), t[1].cast<float>()}; }));
  py::class_<Shape, std::shared_ptr<Shape>>(m, "Shape")
      .def("area", &Shape::area)
      .def_readwrite("centre", &Shape::centre)
      .def_static("alive", [] { return alive; });
  py::class_<Square, Shape, std::shared_ptr<Square>>(m, "Square")
      .def(py::init<double>())
      .def(py::init([](const std::string& text) { return new Square(text.size()); }))
      .def("grow", &Square::grow, py::return_value_policy::reference)
      .def_property_readonly("side", [](const Square& square) { return square.side; })
      .def("__len__", [](const Square&) { return 4; });
  m.def("make_shape", []() -> std::shared_ptr<Shape> { return std::make_shared<Square>(3); });
  m.def("area_of", [](const Shape* shape) { return shape ? shape->area() : -1; });
}
