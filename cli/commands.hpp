// Each subcommand's arguments, and the function that runs it. cli/command_line.cpp has their flags.
// A function also gets the whole command line, to record it, and returns the exit status.
#pragma once

#include "cli/common/arguments.hpp"

namespace attncheck {

struct VerifyArguments {
  KernelArguments kernel;
  PlanArguments plan;
  std::string out;
};
int run_verify(VerifyArguments& arguments, const std::string& command_line);

struct ListArguments {
  bool as_json = false;
};
int run_list(ListArguments& arguments, const std::string& command_line);

struct ReproArguments {
  std::vector<std::string> words;
  KernelArguments kernel;
  std::string property = "accuracy";
  std::vector<std::string> after;
  bool shrink = false;
  std::string dump;
  std::string save;
  std::string out;
};
int run_repro(ReproArguments& arguments, const std::string& command_line);

// What `compare` and `reference` are told about their files.
struct FileArguments {
  std::vector<std::string> files;
  std::string case_words;
  std::vector<std::string> layouts;
  std::vector<std::string> uses;
  std::vector<std::string> ignored;
  bool strict = false;
};

struct CompareArguments {
  FileArguments file;
  KernelArguments kernel;
  std::string name;
  std::string dump;
  std::string out;
};
int run_compare(CompareArguments& arguments, const std::string& command_line);
int run_reference(CompareArguments& arguments, const std::string& command_line);

struct RegressArguments {
  std::vector<std::string> words;
  KernelArguments kernel;
  std::string previous;
  bool list = false;
  std::string out;
};
int run_regress(RegressArguments& arguments, const std::string& command_line);

struct FaultsArguments {
  std::vector<std::string> names;
  bool replay = false;
  bool list = false;
  KernelArguments kernel;
  PlanArguments plan;
};
int run_faults(FaultsArguments& arguments, const std::string& command_line);

struct ReportArguments {
  std::vector<std::string> folders;
  std::string format = "terminal";
  std::string out;
};
int run_report(ReportArguments& arguments, const std::string& command_line);

struct GateArguments : VerifyArguments {
  std::string baseline;
  bool update = false;
  std::string changed_since;
  std::string previous;  // empty: nothing is timed
  std::vector<std::string> timed_cases;
  std::string max_slowdown;
  std::string max_memory_growth;
};
int run_gate(GateArguments& arguments, const std::string& command_line);

struct BenchArguments {
  KernelArguments kernel;
  std::vector<std::string> cases;
  std::vector<std::string> batches;
  std::vector<std::string> lengths;
  std::string tokens;
  std::vector<std::string> dtypes;
  std::vector<std::string> sweeps;
  bool forward_only = false;
  std::string time;
  int64_t rounds = 1;
  std::string memory_limit;
  bool check_all = false;
  std::string out;
};
int run_bench(BenchArguments& arguments, const std::string& command_line);

struct CampaignArguments : VerifyArguments {
  std::vector<std::string> verify_flags;  // for every shard, as they were typed
  int64_t shards = 0;
  std::string address;
  std::string gpus;
  int64_t retries = -1;  // negative: not given
};
int run_campaign(CampaignArguments& arguments, const std::string& command_line);
int run_campaign_folder(CampaignArguments& arguments, const std::string& command_line);

}  // namespace attncheck
