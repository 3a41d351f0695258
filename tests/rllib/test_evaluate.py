"""`remote-sim evaluate`, and KPIs and evaluation in `train`."""

import csv
import math

import imageio
import numpy as np
import pytest
from scipy import stats

from bridge import ConfigError
from bridge.kpis import EpisodeKpis, parse_kpis
from bridge.rllib.judging.summary import estimate
from bridge.rllib.runs.run_folder import find_checkpoint
from sim_cli.scenarios import read_scenarios
from tests.rllib.common import command
from tests.support.helpers import Server

ONE, THREE, RAMP, BROKEN = (f"tests.judged_sims:{name}" for name in ("one", "three", "Ramp", "broken"))


@pytest.fixture(scope="module")
def meter():
    with Server("tests.judged_sims:Meter", "--capacity=3") as server:
        yield server.address


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_policy_runs_each_scenario_on_the_same_seeds(meter, tmp_path):
    (tmp_path / "scenarios.yaml").write_text('007: {price: 2}\n"=1+1\\e[2J$^$":\n')
    (tmp_path / "results.csv").write_text("the earlier results")
    kpis = ["--kpi=energy:sum", "--kpi=energy:max", "--kpi=tank.level:mean", "--kpi=absent:last"]
    options = ["--scenarios=scenarios.yaml", "--episodes=4", "--seed=1", "--out=results.csv"]
    done = command("evaluate", THREE, ONE, RAMP, "--target", meter, *kpis, *options)
    assert done.exit_code == 0, done.output

    expected = [
        [policy, scenario, seed, price * energy + 5 * seed, 5, energy, largest, 3, "", "finished", ""]
        for policy, energy, largest in [(THREE, 15, 3), (ONE, 5, 1), (RAMP, 10, 4)]
        for scenario, price in [("007", 2), ("'=1+1\x1b[2J$^$", 1)]
        for seed in range(1, 5)
    ]
    rows = read("results.csv")
    assert list(rows[0])[:8] == [
        *("checkpoint", "scenario", "seed", "return", "length"),
        *("energy:sum", "energy:max", "tank.level"),
    ]
    found = [[float(cell) if 2 <= column < 8 else cell for column, cell in enumerate(row.values())] for row in rows]
    assert found == expected
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    # The returns are 35, 40, 45 and 50. The seeds' part of them drops out of a paired difference.
    assert any(line.startswith(f"007 {THREE} 4 0 42.50 +/- 10.27 15.00 +/- 0.000") for line in lines)
    assert any(line.startswith(f"007 {THREE} - {ONE} 4 20.00 +/- 0.000 *") for line in lines)
    assert "\x1b" not in done.output
    assert "no value for the KPI absent; its last info has energy, tank.level, name" in done.stderr
    assert imageio.v3.imread("results.png").std() > 0
    assert (tmp_path / "results.1.csv").read_text() == "the earlier results"


def test_the_interval_is_students():
    values = [1.0, 4.0, 2.5, 9.0, -3.0]
    low, high = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert estimate(values) == pytest.approx(((low + high) / 2, (high - low) / 2, 5))
    assert math.isnan(estimate([1.0]).margin)


@pytest.mark.parametrize(("fault", "cause"), [("raise", "ZeroDivisionError"), ("segfault", "SIGSEGV")])
def test_lost_episodes_are_counted_and_in_no_mean(fault, cause, meter):
    scenario = f"--env=reset_options={{fails_on: 2, fault: {fault}}}"
    done = command("evaluate", ONE, "random", "--target", meter, scenario, "--episodes=4", "--out=results.csv")
    assert (done.exit_code, "2 of 8 episodes were lost" in done.stderr) == (1, True)
    lost = [row for row in read("results.csv") if row["status"] == "lost"]
    assert [(row["seed"], row["return"], row["length"], cause in row["error"]) for row in lost] == [
        ("2", "", "1", True)
    ] * 2
    assert f"default {ONE} 3 1 11.67" in " ".join(done.stdout.split())


def test_random_actions_repeat_and_obey_masks():
    for name in ("first", "second"):
        options = ["--init=source=method", "--env=max_instances=3", "--episodes=6", f"--out={name}.csv"]
        assert command("evaluate", "random", "--target=local://tests.sims:Choosy", *options).exit_code == 0
    assert read("first.csv") == read("second.csv")
    assert len({row["return"] for row in read("first.csv")}) > 1


def test_a_slow_episode_holds_up_no_other(tmp_path):
    (tmp_path / "marks").mkdir()
    options = [f"--init={{folder: {tmp_path}/marks, others: 11}}", "--env={max_instances: 2, step_timeout_s: 60}"]
    assert (
        command(
            "evaluate", ONE, "--target=local://tests.judged_sims:Gate", "--no-probe", "--episodes=12", *options
        ).exit_code
        == 0
    )


def test_jobs_do_not_wait_for_instances_that_the_server_lacks(meter):
    done = command(
        "evaluate", ONE, "--target", meter, "--env=max_instances=9", "--episodes=9", "--max-steps=2", "--out=a.csv"
    )
    assert [(row["length"], row["status"]) for row in read("a.csv")] == [("2", "cut off")] * 9, done.output


def test_each_agent_has_its_return():
    options = ["--target=local://tests.sims:Relay", "--episodes=2", "--env=max_instances=1", "--out=results.csv"]
    done = command("evaluate", "tests.judged_sims:first_choice", *options)
    returns = {name: float(cell) for name, cell in read("results.csv")[0].items() if name.startswith("return")}
    assert returns == {"return": 19, "return_early": 5, "return_steady": 8, "return_late": 6}
    assert "return_late" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([BROKEN], 1, "ZeroDivisionError: division by zero"),
        (["tests.judged_sims:first_choice"], 1, "first_choice: action"),
        (["tests.judged_sims:absent"], 2, "cannot be imported"),
        (["runs/absent"], 2, "holds no RLlib checkpoint"),
        ([ONE, ONE], 2, "is given twice"),
        ([ONE, "--kpi=energy"], 2, "KEY:HOW"),
        ([ONE, "--kpi=name:last"], 2, "must be one number, but the info has 'meter'"),
        ([ONE, "--out=results.xlsx"], 2, "must end in .csv"),
        ([ONE, "--init=colour=red"], 1, "colour"),
    ],
)
def test_bad_input_is_named(arguments, status, message, meter):
    done = command("evaluate", *arguments, "--target", meter)
    assert (done.exit_code, message in done.stderr) == (status, True), done.output


@pytest.mark.parametrize("text", ["- cold\n- hot", "setpoint: 5", "{}", "a: {}\na: {}", ""])
def test_a_file_that_holds_no_scenarios_is_refused(text, tmp_path):
    (tmp_path / "scenarios.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"scenarios\.yaml"):
        read_scenarios("scenarios.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_scenario_names_stay_as_they_were_typed(encoding, tmp_path):
    (tmp_path / "scenarios.yaml").write_bytes("1.10: {a: 1e3}\r\n2027-01-05:\r\nKöln: {}\r\n".encode(encoding))
    assert read_scenarios("scenarios.yaml") == {"1.10": {"a": 1000}, "2027-01-05": {}, "Köln": {}}


def test_kpis_of_several_agents_and_of_nans():
    kpis = EpisodeKpis(parse_kpis([f"x:{how}" for how in ("sum", "mean", "last", "max", "min")]), multi_agent=True)
    kpis.add({"a": {"x": 1}, "b": {"x": np.float32(2)}})
    kpis.add({"a": {"x": np.array([6])}, "b": {}})
    assert list(kpis.values().values()) == [9, 3, 4, 6, 1]
    kpis.add({"x": math.nan})
    assert all(map(math.isnan, kpis.values().values()))


SETTINGS = """
train_batch_size_per_learner: 100
num_envs_per_env_runner: 2
min_time_s_per_iteration: 0
evaluation_interval: 2
evaluation_duration: 3
evaluation_config: {env_config: {reset_options: {price: 1000}}}
"""


def test_train_goes_by_its_evaluation_and_shows_kpis(tmp_path):
    (tmp_path / "settings.yaml").write_text(SETTINGS)
    train = ["train", "local://tests.judged_sims:Meter", "--no-probe"]
    # Training's returns stay under 50, so only the evaluation can reach 1000.
    options = ["--config=settings.yaml", "--stop-return=1000", "--stop-iterations=9", "--out=run"]
    done = command(*train, *options, "--kpi=tank.level:sum", "--env=reset_options={price: 0}", "--init=length=4")
    first, second = read("run/progress.csv")
    assert (first["tank.level"], first["evaluation_return"], first["evaluation_tank.level"]) == ("10.0", "", "")
    assert (float(second["evaluation_return"]) > 1000, second["evaluation_tank.level"]) == (True, "10.0")
    assert done.stdout.count("tank.level 10.00") == 3 and done.stdout.count("(evaluation: return ") == 1
    assert float((tmp_path / "run/best").read_text().split()[1]) == float(second["evaluation_return"])
    assert imageio.v3.imread("run/learning_curve.png").shape[0] == 650

    command(*train, "--resume=run", "--stop-iterations=5", "--kpi=tank.level:last", "--kpi=energy:sum")
    rows = read("run/progress.csv")
    assert [bool(row["energy"]) for row in rows] == [False, False, True, True, True]
    assert [bool(row["evaluation_return"]) for row in rows] == [False, True, False, True, False]
    best = max(rows[1::2], key=lambda row: float(row["evaluation_return"]))
    assert int(find_checkpoint("run/best").name.split("-")[1]) == int(best["iteration"])

    # The run's own target, `init` and scenario hold for the baseline too.
    assert command("evaluate", "run", ONE, "--episodes=3", "--env=max_instances=2", "--out=a.csv").exit_code == 0
    assert [float(row["return"]) for row in read("a.csv")] == [0, 4, 8] * 2
    command(*train, "--resume=run", "--out=other", "--stop-iterations=6", "--init=length=2")
    assert "were trained with different `init`; choose one with --init" in command("evaluate", "run", "other").stderr
    refused = command("evaluate", "run", "--target=local://CartPole-v1", "--env={init: null, max_instances: 1}")
    assert "run: the policy was trained on Box" in refused.stderr
