// Compiling with the real NVRTC, through the disk cache.
#include "cuda/runtime/compiler.h"

#include <thread>

#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/nvrtc_library.h"
#include "ioattn/system.h"
#include "sandbox.h"

namespace ioattn::cuda {
namespace {

class CompilerTest : public Sandbox {
 protected:
  static std::size_t entries() { return DiskCache::from_environment().usage().entries; }

  static bool compiles(const KernelSource& source) {
    const std::size_t before = kernel_counts().compiled;
    read_or_compile(source);
    return kernel_counts().compiled > before;
  }
};

TEST_F(CompilerTest, GivesACubinAndTheAssemblersReportEveryTime) {
  for (int repeat = 0; repeat < 2; ++repeat) {
    const Compiled compiled = compile(fill_kernel());
    EXPECT_TRUE(compiled.cubin.starts_with("\177ELF"));
    EXPECT_TRUE(mentions(compiled.log, {"sm_90a", "registers", "spill"}));
  }
}

TEST_F(CompilerTest, AnErrorCarriesTheLogAndIsNotCached) {
  KernelSource source = fill_kernel();
  source.text += "\nstatic_assert(false, \"tile too wide\");";
  EXPECT_TRUE(mentions(error_of([&] { read_or_compile(source); }),
                       {"could not compile fill for sm_90a", "tile too wide"}));
  EXPECT_EQ(entries(), 0);
}

TEST_F(CompilerTest, AnUnknownArchitectureGetsThePtxOfTheNewestKnownOneBelowIt) {
  EXPECT_TRUE(mentions(compile(fill_kernel(1, "sm_76")).cubin, {".target sm_75\n"}));
  EXPECT_TRUE(mentions(compile(fill_kernel(1, "sm_99")).cubin, {".target sm_90\n"}));
  const std::string ptx = read_or_compile(fill_kernel(1, "sm_990"));
  EXPECT_TRUE(mentions(ptx, {".target sm_", ".entry fill"}));
  EXPECT_EQ(ptx.find('\0'), ptx.size() - 1);
  EXPECT_FALSE(compiles(fill_kernel(1, "sm_990")));
  EXPECT_EQ(read_or_compile(fill_kernel(1, "sm_990")), ptx);
  EXPECT_TRUE(compiles(fill_kernel(1, "sm_991")));
}

TEST_F(CompilerTest, NoPtxStandsInForAnOldOrASpecificArchitecture) {
  for (const std::string architecture : {"sm_20", "sm_990a"}) {
    EXPECT_TRUE(mentions(error_of([&] { compile(fill_kernel(1, architecture)); }),
                         {"could not compile fill for " + architecture}));
  }
}

TEST_F(CompilerTest, ASecondProcessReadsTheCache) {
  const std::string cubin = read_or_compile(fill_kernel());
  CONTINUE_IN_CHILD();
  EXPECT_EQ(system_info().kernels_compiled, 0);
  EXPECT_EQ(system_info().kernels_from_disk, 1);
  EXPECT_EQ(system_info().cache_entries, 1);
  EXPECT_EQ(cubin, compile(fill_kernel()).cubin);
}

TEST_F(CompilerTest, SourceAndArchitectureAreInTheKey) {
  EXPECT_TRUE(compiles(fill_kernel(1, "sm_90a")));
  EXPECT_TRUE(compiles(fill_kernel(2, "sm_90a")));
  EXPECT_TRUE(compiles(fill_kernel(1, "sm_80")));
  EXPECT_FALSE(compiles(fill_kernel(1, "sm_90a")));
}

TEST_F(CompilerTest, TheCompilerIsInTheKey) {
  if (is_child()) {
    EXPECT_EQ(read_or_compile(fill_kernel()), "cubin by " + std::to_string(nvrtc().version.major));
    return;
  }
  use_mock_driver();
  set_variable("MOCK_DRIVER_VERSION", "13000");
  for (const char* file : {"nvrtc12/libnvrtc.so.12", "nvrtc13/libnvrtc.so.13"}) {
    set_variable("IOATTN_NVRTC", mocks() / file);
    EXPECT_TRUE(run_children());
  }
  EXPECT_EQ(entries(), 2);
}

TEST_F(CompilerTest, ATruncatedEntryIsCompiledAgainAndMended) {
  const std::string cubin = read_or_compile(fill_kernel());
  fs::resize_file(*fs::directory_iterator(scratch / "cache"), cubin.size() / 2);
  EXPECT_EQ(read_or_compile(fill_kernel()), cubin);
  EXPECT_FALSE(compiles(fill_kernel()));
}

TEST_F(CompilerTest, SixteenProcessesStartAtOnce) {
  if (is_child()) {
    EXPECT_EQ(read_or_compile(fill_kernel()), compile(fill_kernel()).cubin);
    return;
  }
  EXPECT_TRUE(run_children(16));
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch / "cache"), {}), 1);
  EXPECT_FALSE(compiles(fill_kernel()));
}

TEST_F(CompilerTest, ThreadsCompileAtOnce) {
  std::vector<std::string> cubins(4);
  {
    std::vector<std::jthread> threads(4);
    for (int i = 0; i < 4; ++i) {
      threads[i] = std::jthread([&, i] { cubins[i] = read_or_compile(fill_kernel(i)); });
    }
  }
  for (int i = 0; i < 4; ++i) EXPECT_EQ(cubins[i], compile(fill_kernel(i)).cubin);
}

class ReadOnlyHomeTest : public CompilerTest {
 protected:
  void SetUp() override {
    CompilerTest::SetUp();
    set_variable("IOATTN_CACHE_DIR", "");
    set_variable("XDG_CACHE_HOME", "");
    set_variable("HOME", scratch);
  }

  void TearDown() override {
    if (!is_child()) set_permissions(fs::perms::owner_all);
    CompilerTest::TearDown();
  }

  // Root ignores permissions, so it becomes an ordinary user.
  void give_up_writing() {
    nvrtc();
    set_permissions(static_cast<fs::perms>(0555));
    constexpr uid_t kNobody = 65534;
    ASSERT_TRUE(geteuid() != 0 || setuid(kNobody) == 0);
  }

 private:
  void set_permissions(fs::perms permissions) {
    fs::permissions(scratch, permissions);
    for (const auto& entry : fs::recursive_directory_iterator(scratch)) {
      fs::permissions(entry, permissions);
    }
  }
};

TEST_F(ReadOnlyHomeTest, KernelsAreStillCompiled) {
  CONTINUE_IN_CHILD();
  give_up_writing();
  EXPECT_EQ(read_or_compile(fill_kernel()), compile(fill_kernel()).cubin);
  EXPECT_FALSE(fs::exists(scratch / ".cache"));
  EXPECT_EQ(system_info().cache_directory, "");
}

TEST_F(ReadOnlyHomeTest, EarlierEntriesAreStillRead) {
  CONTINUE_IN_CHILD();
  ASSERT_TRUE(compiles(fill_kernel(1)));
  give_up_writing();
  EXPECT_FALSE(compiles(fill_kernel(1)));
  EXPECT_TRUE(compiles(fill_kernel(2)));
  EXPECT_EQ(entries(), 1);
  EXPECT_EQ(system_info().cache_directory, scratch / ".cache/ioattn");
}

}  // namespace
}  // namespace ioattn::cuda
