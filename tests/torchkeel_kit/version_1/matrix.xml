<?xml version='1.0' encoding='utf-8'?>
<testsuites name="keel matrix">
  <testsuite name="ext-1.0-py3-none-manylinux_2_28_x86_64.whl" tests="1" failures="0" errors="0" skipped="0">
    <properties>
      <property name="schema" value="1" />
      <property name="sha256" value="e0444aef494b1f4601272f7974c975ea0ac28292d460dea3d545ecc8d6cfcbac" />
    </properties>
    <testcase classname="ext" name="pypi torch 2.10.0, Python 3.10.22" time="0.07">
      <system-out>load ext/libk.so: passed
import ext: passed
test cpu: passed
</system-out>
    </testcase>
  </testsuite>
</testsuites>