// With a new gcc, each of these needs a newer libstdc++ than manylinux has.
#include <exception>
#include <filesystem>
#include <iostream>
#include <sstream>

extern "C" void report() {
  int total = 0;
#pragma omp parallel for reduction(+ : total)
  for (int i = 1; i <= 4; ++i) total += i;

  std::ostringstream text;
  try {
    std::rethrow_exception(std::make_exception_ptr(std::runtime_error("caught")));
  } catch (const std::exception& error) {
    text << error.what() << ' ' << std::filesystem::path("a/b.c").extension().string();
  }
  std::cout << text.str() << ' ' << total << std::endl;
}
