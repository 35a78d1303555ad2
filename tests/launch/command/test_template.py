import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launch.command import template
from planner.errors import InputError

SHOW = shlex.join([sys.executable, "-S", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
AWKWARD = st.text(" \t\n'\"\\$`(){}#;&|*~!aé", max_size=8)


def words_of(line, **values):
    filled = template.fill(f"{SHOW} {line}", values)
    return json.loads(subprocess.check_output(["bash", "-c", filled]))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(AWKWARD, st.lists(AWKWARD, max_size=3))
def test_values_stay_data_wherever_they_stand(folder, args):
    line = """{trial_dir} "<{trial_dir}>" '<{trial_dir}>' "$(printf '%s.' {trial_dir})" {args}"""
    found = words_of(line, trial_dir=folder, args=args)
    assert found == [folder, f"<{folder}>", f"<{folder}>", f"{folder}.", *args]


def test_quoted_args_are_one_word_for_an_inner_shell():
    (word,) = words_of('"train {args}"', args=["--name", "it's $HOME"])
    assert shlex.split(word) == ["train", "--name", "it's $HOME"]


def test_the_shells_own_braces_and_comments_are_left_alone():
    line = """${NOT_SET:-gpus} {1,2} '{print}' \\{gpus} # it's {gpus}"""
    template.check(line)
    assert words_of(line, gpus="8") == ["gpus", "1", "2", "{print}", "{gpus}"]


def test_a_placeholder_may_be_spelt_with_dashes_or_capitals():
    assert words_of("{Hidden-Size} {hidden_size}", hidden_size="64") == ["64", "64"]


@pytest.mark.parametrize("line", ["--save {checkpoint_dirs}", '--save "{checkpoint-dr}/a"'])
def test_a_misspelt_placeholder_is_refused(line):
    with pytest.raises(InputError, match=r"Did you mean .?checkpoint_dir"):
        template.check(line)
