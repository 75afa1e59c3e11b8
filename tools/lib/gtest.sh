# shellcheck shell=bash
# Runs the GoogleTest cases that need hardware, where a skip must not look like a pass.

# has_tests PROGRAM FILTER
has_tests() {
  local listing
  listing=$("$1" --gtest_list_tests --gtest_filter="$2") || die "cannot list the tests of $1"
  [[ $listing == *$'\n  '* ]]
}

# run_tests PROGRAM FILTER LOG fails if a test fails, hangs or if none matches.
run_tests() {
  timeout --foreground -v 30m "$1" --gtest_filter="$2" --gtest_color=no --gtest_brief=0 | tee "$3" &&
    grep -q '^\[ *OK \]' "$3"
}

# skipped_any LOG
skipped_any() { grep -q '^\[ *SKIPPED \]' "$1"; }
