import io
import itertools
import socket
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy import stats

import aegislib
from aegislib.cli import main
from aegislib.flows.windows import NAMES, group_windows, window_features
from aegislib.game.arena import (
    LEVELS,
    MAX_FPR,
    OTHERS,
    PERIODS,
    build_arena,
    family_numbers,
    level_moves,
    playing_families,
)
from aegislib.game.coevolution import Settings, _Contest, brc_ashade_rf
from aegislib.game.double_oracle import double_oracle, maximin, solve_game
from aegislib.game.emulator import BLUE, RED, Emulator
from aegislib.game.export import blue_detectors, blue_policy
from aegislib.game.opponents import Mixture, best_response, expected, play
from aegislib.game.records import Replay
from aegislib.game.stages import STAGES, stage_of
from aegislib.game.surrogate import Surrogate, worth_evaluating
from aegislib.study.contests import contest
from aegislib.study.judging import judge, judge_exported


@pytest.fixture(scope="module")
def parts(flows):
    return Replay.of(flows, windows=True).split(0)


@pytest.fixture(scope="module")
def arena(parts):
    return build_arena(*parts, 0)


@pytest.fixture(scope="module")
def game(arena):
    return Emulator([arena, arena])


def random_policies(game, n, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return [torch.rand(game.runs, n, len(low), generator=draws) for low, _ in game.boxes]


def test_window_features_by_hand():
    flows = pd.DataFrame(
        {
            "timestamp": pd.to_datetime([5.7, 5.1, 6.0, 5.2, 5.3], unit="s"),
            "src_ip": ["a", "a", "a", "a", "b"],
            "protocol": [17, 6, 6, 6, 1],
            "dst_port": [53, 80, 80, 80, 0],
        }
    )
    columns = {
        "packets": [2, 4, 9, 6, 1],
        "fwd_bytes": [100, 300, 9, 500, 1],
        "bwd_bytes": [0, 80, 9, 90, 1],
        "duration": [9] * 5,
    }
    windows = group_windows(flows)
    table = window_features({name: torch.tensor(v).double() for name, v in columns.items()}, windows)
    assert windows.owner.tolist() == [0, 0, 2, 0, 1] and table.shape == (3, 41) == (3, len(set(NAMES)))
    wanted = {
        "flows": 3,
        "packets_sum": 12,
        "fwd_bytes_mean": 300,
        "fwd_bytes_std": np.std([100, 300, 500]),
        "bwd_bytes_max": 90,
        "fwd_bytes_entropy": stats.entropy([1, 2], base=2),
        "duration_entropy": 0,
        "unanswered_share": 1 / 3,
        "inter_arrival_max": 0.5,
        "inter_arrival_skew": stats.skew([0.1, 0.1, 0.5]),
        "udp_share": 1 / 3,
        "dst_port_diversity": 2 / 3,
        "dst_port_entropy": stats.entropy([1, 2], base=2),
    }
    assert {name: table[0, NAMES.index(name)].item() for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_records_keep_their_windows_when_edited_or_taken_apart(parts):
    records = parts[1]
    edited, benign = records.features(level_moves()[:: LEVELS**3 - 1]), torch.tensor(records.family == "benign")
    torch.testing.assert_close(edited[:, 0], records.features())
    assert torch.equal(edited[benign, 0], edited[benign, 1]) and (edited[~benign, 0] != edited[~benign, 1]).any(1).all()
    assert torch.equal(records[np.array([7, 2])].features(), records.features()[[7, 2]])


@pytest.mark.parametrize(
    ("family", "stage"),
    [
        ("Infiltration - Portscan", "reconnaissance"),
        ("Infiltration", "installation"),
        ("Botnet", "command and control"),
        ("C&C", "command and control"),
        ("PartOfAHorizontalPortScan", "reconnaissance"),
        ("flow=From-Botnet-V42-UDP-DNS", "reconnaissance"),
        ("flow=From-Botnet-V42-TCP-Established-HTTP-Binary-Download-9", "installation"),
        ("flow=From-Botnet-V42-TCP-CC6-Plain-HTTP-Encrypted-Data", "command and control"),
        ("flow=From-Botnet-V42-TCP-Attempt-SPAM", "actions on objectives"),
        ("Mystery", "actions on objectives"),
    ],
)
def test_a_family_has_one_stage(family, stage):
    assert list(STAGES)[stage_of(family)] == stage


@pytest.mark.parametrize("windows", [False, True])
def test_the_emulator_agrees_with_the_exported_detector_on_every_record(windows):
    """Thousands of records, a family that is too small to play alone, rows that lack a measurement, and thresholds as
    uneven as the optimizers can make them."""
    flows = aegislib.simulate_flows(20_000)
    flows.loc[flows.index[flows["label"] == "Beacon"][::200], "label"] = "Rare"
    flows.loc[::400, "fwd_bytes"] = np.nan
    parts = Replay.of(flows, windows=windows).split(0)
    arena, names, attacks = build_arena(*parts, 0), playing_families(*parts), parts[2].attacks
    game = Emulator([arena], "test")
    assert names[-1] == OTHERS and len(parts[2].benign.family) > 1500 and attacks.always_alerts.any() != windows
    red, blues = random_policies(game, 6)
    blues, family = torch.cat([blues, blues.round()], 1), family_numbers(attacks, names)
    edit = ((red[0, 0].view(-1, 4)[:, :3] * LEVELS).long() @ torch.tensor([LEVELS**2, LEVELS, 1]))[family]
    edited = attacks.features(level_moves())[torch.arange(len(edit)), edit]
    quiet, attacked = game(game.passive_red(), blues), game(red[:, :1], blues)
    for k, detector in enumerate(blue_detectors(arena, blues[0])):

        def alerts(records, x=None, detector=detector):
            return (detector.score(records.features() if x is None else x) > 0).numpy() | records.always_alerts

        assert quiet.detection[0, k].item() == pytest.approx(alerts(attacks).mean())
        assert quiet.false_positives[0, k].item() == pytest.approx(alerts(parts[2].benign).mean())
        by_family = pd.Series(alerts(attacks, edited)).groupby(family).mean()
        np.testing.assert_allclose(attacked.by_family[0, k, by_family.index.tolist()], by_family, rtol=1e-6)
        assert alerts(parts[1].benign).mean() <= MAX_FPR
    assert quiet.detection.std() > 0.01 and (attacked.detection < quiet.detection).any()


def test_a_record_that_ties_with_the_threshold_does_not_alert(arena, parts):
    """The untuned threshold is the score of a benign validation record."""
    game = Emulator([arena])
    scores = blue_detectors(arena, game.untuned_blue()[0])[0].score(parts[1].benign.features())
    false_positives = game(game.passive_red(), game.untuned_blue()).false_positives.item()
    assert (scores == 0).any() and false_positives == pytest.approx((scores > 0).double().mean().item())


def test_the_periods_share_out_the_records(arena):
    whole, periods = Emulator([arena]), [Emulator([arena], period=k) for k in range(PERIODS)]
    red, blue = random_policies(whole, 20)
    mean = torch.stack([game(red, blue).detection for game in periods]).mean(0)
    torch.testing.assert_close(mean, whole(red, blue).detection, atol=0.01, rtol=0)
    assert not all(game.stages.equal(whole.stages) for game in periods)  # a stage with no records is skipped
    assert all(best_response(game, Mixture.evenly(blue[:, :1]), 0).red.isfinite() for game in periods)


def test_a_run_meets_each_later_game_in_turn(arena):
    first, second = (Emulator([arena], period=k) for k in (0, 1))
    settings = Settings(population=8, generations=10, surrogate=False, coevolve=False)
    steady, drifting = (brc_ashade_rf(first, settings, later=later).history for later in ([], [second]))
    assert (steady["blue_payoff"] == drifting["blue_payoff"]).tolist() == [True] * 5 + [False] * 5


def test_mistakes_are_named(arena, parts, flows):
    blue = Emulator([arena]).untuned_blue()
    other_meter = Replay.of(flows.assign(meter="cicflowmeter-original"), windows=True).records
    mistakes = {
        "the test records must include": lambda: build_arena(*parts[:2], parts[2].benign, 0),
        "needs 100 benign validation records": lambda: build_arena(*Replay.of(flows[:300], windows=False).split(0), 0),
        "must be a DataFrame": lambda: Replay.of("flows.csv", windows=False),
        "a list of arenas": lambda: Emulator(arena),
        "generations": lambda: Settings(generations=0),
        "must be 9 numbers": lambda: blue_policy(arena, blue, parts[0]),
        "from 0 to 1": lambda: blue_policy(arena, (blue[0, 0] - 1).tolist(), parts[0]),
        "other features": lambda: blue_policy(arena, blue[0, 0], Replay.of(flows, windows=False).records),
        "another meter": lambda: blue_policy(arena, blue[0, 0], other_meter),
        "parts of a replay": lambda: blue_policy(arena, blue[0, 0], flows),
        "must be one arena": lambda: blue_policy([arena], blue[0, 0], parts[0]),
        "from one replay": lambda: build_arena(*parts[:2], Replay.of(flows, windows=False).records, 0),
        "no label matches 'pendng'": lambda: Replay.of(flows, windows=False, ignore="pendng"),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(aegislib.InputError, match=words):
            mistake()


def test_the_game_takes_the_users_own_labels(flows):
    codes = flows["label"].str.lower().map(lambda name: "7" if name == "benign" else str(10 + len(name)))
    with pytest.raises(aegislib.InputError, match="say which is benign"):
        Replay.of(flows.assign(label=codes), windows=False)
    left_out = codes.min()
    family = Replay.of(flows.assign(label=codes), windows=False, benign="7", ignore=left_out).records.family
    assert (family == "benign").sum() == (codes == "7").sum() > 0
    assert len(family) == (codes != left_out).sum()


def test_an_exported_policy_reads_labels_as_its_game_did(arena, flows, tmp_path):
    own = flows.assign(label=flows["label"].mask((flows["label"] == "BENIGN") & (flows.index % 2 == 0), "office"))
    train = Replay.of(own, windows=True, benign="office|benign").split(0)[0]
    blue_policy(arena, Emulator([arena]).untuned_blue()[0, 0], train).save(tmp_path)
    found = aegislib.evaluate(aegislib.load_policy(tmp_path), own[:600], queries=8)
    assert found["benign_rows"] == (flows["label"][:600] == "BENIGN").sum()


@pytest.mark.parametrize("pattern", ["benign", "ignore"])
def test_a_list_of_labels_is_not_taken_for_a_pattern(flows, policy, pattern):
    for call in (aegislib.tune, partial(aegislib.evaluate, policy), partial(Replay.of, windows=False)):
        with pytest.raises(aegislib.InputError, match=f"{pattern} must be one regular expression"):
            call(flows, **{pattern: ["BENIGN"]})


def test_each_part_says_where_its_flows_are(flows):
    shuffled = flows.sample(frac=1, random_state=0)
    parts = Replay.of(shuffled, windows=True).split(0)
    assert sorted(np.concatenate([part.positions for part in parts])) == list(range(len(flows)))
    held_out = Replay.of(shuffled.iloc[parts[2].positions], windows=True).records
    torch.testing.assert_close(held_out.features(), parts[2].features())


def test_alerting_on_everything_is_not_on_offer(game):
    red, blue = random_policies(game, 200)
    assert game(red, blue * (torch.arange(200) > 0)[:, None]).false_positives.max() <= MAX_FPR


def test_the_game_is_equivalent_to_a_zero_sum_one(game):
    """Each side's payoff differs from the common value only by a term that the other side controls."""
    red, blue = random_policies(game, 30)
    against_blue, against_red = game(red, blue[:, :1]), game(red[:, :1], blue)
    assert (against_blue.value - against_blue.red).std(1).max() < 1e-6
    assert (against_red.value + against_red.blue).std(1).max() < 1e-6


@pytest.mark.parametrize("side", [0, 1])
def test_every_coordinate_has_a_benefit_and_a_cost(arena, side):
    """Moving it one way helps in some games and hurts in others."""
    game = Emulator([arena])
    policies, mixed = random_policies(game, 2000), []
    for coordinate in range(policies[side].shape[2]):
        payoffs = []
        for value in (0.1, 0.9):
            moved = [each.clone() for each in policies]
            moved[side][..., coordinate] = value
            payoffs.append(game(*moved)[side])
        change = payoffs[1] - payoffs[0]
        mixed.append(bool(change.min() < -1e-5 and change.max() > 1e-5))
    if side == BLUE:  # a threshold has a cost only where benign records resemble its family
        assert all(mixed[:3]) and any(mixed[3:])
    else:  # an edit has a benefit only where it evades
        assert np.reshape(mixed, (-1, 4)).any(0).all()


def test_a_best_response_beats_no_tuning_on_test_records_and_chance_loses(arena):
    """The positive controls, in the leading term of the payoff as well as in the whole."""
    game, test = Emulator([arena]), Emulator([arena], "test")
    red = aegislib.minimize(
        lambda red: -game(red, game.untuned_blue()).red, *game.boxes[RED], method="jade", evaluations=3000
    ).x[:, None]
    blue = aegislib.minimize(lambda blue: -game(red, blue).blue, *game.boxes[BLUE], method="jade", evaluations=3000).x
    tuned, untuned, chance = (
        test(red, each) for each in (blue[:, None], game.untuned_blue(), random_policies(game, 300)[BLUE])
    )
    assert tuned.blue > untuned.blue > chance.blue.mean()
    assert tuned.stage_detection.sum() > untuned.stage_detection.sum() > chance.stage_detection.sum(2).mean()


def test_reds_first_scores_are_against_blues_first_champion(game):
    red, blue = _Contest(game, Settings(population=12, surrogate=False), 0).sides
    torch.testing.assert_close(-red.loss, game(red.x, blue.champion).red)


def test_the_attacked_detection_is_the_least_of_all_edits_and_reshaping_does_more(arena, parts):
    game = Emulator([arena], "test")
    blue = random_policies(game, 1)[BLUE]
    steps = (torch.tensor(list(itertools.product(range(LEVELS), repeat=3))) + 0.5) / LEVELS
    reds = torch.nn.functional.pad(steps, (0, 1), value=0.5).repeat(1, game.families)[None]
    least = 100 * (game(reds, blue).by_family.amin(1) * game.shares).sum()
    judged, real = (
        judge([arena], Mixture.evenly(blue), 0).iloc[0],
        judge_exported(arena, parts[2], blue[0], [True], 0).iloc[0],
    )
    assert (
        judged["attacked detection"] == pytest.approx(least.item()) and real["worst case"] < least < real["detection"]
    )


def test_no_policy_is_best_against_everything(game):
    red, blue = random_policies(game, 100)
    value = torch.stack([game(red, one).value for one in blue.split(1, 1)], 2)
    for payoff in (value, -value.mT):
        assert (payoff.amax(1, keepdim=True) - payoff).amax(2).min() > 0.005


def test_the_filter_passes_three_in_ten_and_anything_uncertain():
    mean, spread = torch.arange(50.0)[None] / 50, torch.zeros(1, 50)
    assert worth_evaluating(mean, spread, kappa=0.5, tau=0.7, sigma_max=0.15).sum() == 15
    spread[0, [0, 1, 33]] = torch.tensor([0.15, 0.14, 0.1])
    assert worth_evaluating(mean, spread, kappa=0.5, tau=0.7, sigma_max=0.15)[0, [0, 1, 33]].tolist() == [
        True,
        False,
        True,
    ]


def test_the_surrogate_forgets():
    x, surrogate = np.random.default_rng(0).random((400, 4), np.float32), Surrogate(0, window=400, trees=10)
    surrogate.add(np.c_[x, 9 + x[:, :2]])
    surrogate.add(np.c_[x, x[:, :2]])
    surrogate.fit()
    mean, spread = surrogate.predict(x, 1)
    assert np.abs(mean - x[:, 1]).mean() < 0.1 and (spread > 0).all()


@pytest.mark.parametrize("changes", [{}, {"surrogate": False}, {"rescore": True}])
def test_true_evaluations_are_counted_exactly(game, changes):
    result = brc_ashade_rf(game, Settings(population=12, evaluations=300, **changes))
    last = result.history.groupby("run").last()
    assert (last["blue_spent"] == 300).all() and (last["red_spent"] <= 300).all()
    for surrogate, (_, row) in zip(result.surrogates, last.iterrows(), strict=False):
        assert sum(map(len, surrogate.seen)) == row["blue_spent"] + row["red_spent"]
    assert (last["generation"] > 300 / 12).all() == (not changes)


def test_stagnation_stops_a_run_and_only_rescoring_lets_a_payoff_fall(game):
    settings = Settings(population=12, generations=400, stagnation=10, surrogate=False)
    literal = brc_ashade_rf(game, settings).history.groupby("run")
    assert literal["stagnated"].last().all() and (literal["blue_stored"].diff().dropna() >= 0).all()
    assert (literal["blue_stored"].apply(lambda stored: np.ptp(stored[-11:])) < 1e-5).all()
    rescored = brc_ashade_rf(game, replace(settings, rescore=True, generations=30)).history
    np.testing.assert_allclose(rescored["blue_stored"], rescored["blue_payoff"], atol=1e-6)


def test_tuning_beats_the_default_and_a_best_response_beats_chance(game):
    tuned = play(game, "shade", evaluations=600, coevolve=False, seed=0, population=20)
    assert (
        game(game.passive_red(), tuned.path[:, -1:]).blue > game(game.passive_red(), game.untuned_blue()).blue
    ).all()
    famed = play(game, "de", evaluations=600, coevolve=True, hall_of_fame=5, seed=0, population=20)
    assert (tuned.spent[:, -1] == 600).all() and (famed.spent[:, -1] == 600).all() and famed.path.shape[1] == 6
    blue = Mixture.evenly(tuned.path[:, -1:])
    assert (
        best_response(game, blue, seed=0).red[:, 0] >= expected(game, random_policies(game, 500)[0], blue).red.amax(1)
    ).all()


def test_double_oracle_solves_rock_paper_scissors_where_champion_play_cycles():
    wins, moves = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]), torch.eye(3)

    def reply(mixture):
        return moves[(wins @ (mixture.chances[0] @ mixture.strategies[0])).argmax()][None, None]

    rock = moves[None, :1]
    solved = double_oracle(lambda red, blue: (red @ wins * blue).sum(-1), reply, reply, rock, rock, rounds=3)
    assert (solved.chances[0] @ solved.strategies[0]).tolist() == pytest.approx([1 / 3] * 3)
    champions = [rock]
    for _ in range(6):
        champions.append(reply(Mixture.evenly(champions[-1])))
    assert [int(champion.argmax()) for champion in champions] == [0, 1, 2, 0, 1, 2, 0]
    assert maximin(np.array([[3.0, -1], [-2, 1]])) == pytest.approx([3 / 7, 4 / 7])


def test_double_oracle_is_harder_to_exploit_than_the_default(game):
    blues = solve_game(game, evaluations=3000, seed=0), Mixture.evenly(game.untuned_blue())
    solved, default = (best_response(game, blue, seed=1).value for blue in blues)
    assert (solved < default).all()


def test_the_blue_champion_runs_under_aegis_score(arena, parts, flows, tmp_path):
    blue = brc_ashade_rf(Emulator([arena]), Settings(generations=3)).blue[0, 0]
    policy = blue_policy(arena, blue, parts[0])
    policy.save(tmp_path)
    shuffled = flows.sample(frac=1, random_state=0).drop(columns="label")
    shuffled.to_csv(tmp_path / "flows.csv", index=False)
    assert main(["score", str(tmp_path), str(tmp_path / "flows.csv"), "--out", str(tmp_path / "alerts.csv")]) == 0
    alerts = pd.read_csv(tmp_path / "alerts.csv").set_axis(shuffled.index).sort_index()
    assert alerts["alert"].tolist() == policy.score(flows)["alert"].tolist()
    assert (alerts.groupby([flows["timestamp"].dt.floor("s"), flows["src_ip"]])["score"].nunique() == 1).all()
    hostile = (flows["label"] != "BENIGN").groupby([flows["timestamp"].dt.floor("s"), flows["src_ip"]]).transform("any")
    rates = alerts["alert"].groupby(hostile).mean()
    assert rates[True] > 0.6 and rates[False] < 0.02

    figures, by_label = (
        aegislib.evaluate(policy, flows, queries=64),
        alerts["alert"].groupby(flows["label"] != "BENIGN").mean(),
    )
    assert [figures["false_positive_rate"], figures["clean_recall"]] == pytest.approx(by_label.tolist())
    assert figures["certified_recall"] == 0 < figures["worst_case_recall"] < figures["clean_recall"]
    still = aegislib.evaluate(policy, flows, pad=0, packets=0, delay=0, reshape=1, queries=32)
    assert still["worst_case_recall"] == pytest.approx(still["clean_recall"])
    benign = flows[flows["label"] == "BENIGN"]
    assert 0.02 < aegislib.calibrate(policy, benign, max_fpr=0.05).score(benign)["alert"].mean() <= 0.05


def test_no_red_vector_reaches_disk_and_no_socket_opens(arena, parts, tmp_path, monkeypatch):
    reds, emulate = [], Emulator.__call__
    monkeypatch.setattr(Emulator, "__call__", lambda self, red, blue: (reds.append(red), emulate(self, red, blue))[1])
    monkeypatch.setattr(socket.socket, "__init__", lambda *_, **__: pytest.fail("the emulator opened a socket"))
    monkeypatch.chdir(tmp_path)
    table = contest([arena], "simulated", "brc", "coevolving", 150, range(1))
    assert not list(tmp_path.iterdir())
    blue_policy(arena, torch.tensor(table.filter(regex=r"^blue \d").to_numpy()[0]), parts[0]).save(tmp_path)

    stored = pd.read_parquet(io.BytesIO(table.to_parquet())).to_numpy(np.float32).flatten()
    tensors = [*safetensors.torch.load_file(tmp_path / "policy.safetensors").values(), *arena.values()]
    on_disk = np.concatenate([stored, *(tensor.float().flatten() for tensor in tensors)])

    def leaked(vectors):
        """Whole vectors found among the stored numbers. The archive may carry single coordinates to blue."""
        vectors = vectors[(vectors % 0.5 != 0).all(1)].numpy()
        return np.isin(vectors, on_disk).all(1).any()

    assert leaked(torch.tensor(table.filter(regex=r"^blue \d").to_numpy()))
    assert len(reds) > 10 and not leaked(torch.cat([red.flatten(0, 1) for red in reds]))
