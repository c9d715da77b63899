<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="attncheck">
  <testsuite name="k.so on host (CPU)" tests="2" failures="0" errors="0" skipped="0" time="0.032">
    <testcase classname="k.so on host (CPU)" name="verdict"><system-out>3 passed</system-out></testcase>
    <testcase classname="k.so on host (CPU)" name="accuracy"><system-out>3 passed</system-out></testcase>
  </testsuite>
</testsuites>
