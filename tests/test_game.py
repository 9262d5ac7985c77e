import io
import socket
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy import stats

import aegislib
from aegislib.cli import main
from aegislib.flows.windows import NAMES, group_windows, window_features
from aegislib.game.arena import EPISODE, LEVELS, build_arena, level_moves, stage_families
from aegislib.game.coevolution import Settings, brc_ashade_rf
from aegislib.game.double_oracle import double_oracle, maximin, solve_game
from aegislib.game.emulator import MAX_FPR, Emulator
from aegislib.game.export import blue_detector, blue_policy
from aegislib.game.opponents import Mixture, best_response, expected, play
from aegislib.game.records import Replay
from aegislib.game.surrogate import Surrogate, worth_evaluating
from aegislib.study.contests import contest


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
    return torch.rand(2, game.runs, n, game.dim, generator=torch.Generator().manual_seed(seed))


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


def test_an_episode_has_enough_records_and_every_stage_has_a_family(arena):
    assert arena["test/log_odds"].shape[0] == LEVELS**3 and arena["test/log_odds"][0].numel() >= EPISODE
    assert stage_families(["Portscan", "Mystery"])[[0, 2, 6]].tolist() == [[True, False], [True, True], [False, True]]


@pytest.mark.parametrize("windows", [False, True])
def test_the_emulator_agrees_with_the_exported_detector_on_every_benign_record(windows):
    """Thousands of benign records, and thresholds as uneven as the optimizers can make them."""
    parts = Replay.of(aegislib.simulate_flows(20_000), windows=windows).split(0)
    arena = build_arena(*parts, 0)
    game = Emulator([arena], "test")
    validation, test = (part[np.flatnonzero(part.family == "benign")].features() for part in parts[1:])
    assert len(test) > 1500
    blues = random_policies(game, 12)[1]
    for blue in (*blues.split(1, 1), *blues.round().split(1, 1)):
        detector, outcome = blue_detector(arena, blue[0, 0]), game(game.passive_red(), blue)

        def alerts(x, detector=detector):
            return (detector.score(x) > detector.threshold).float()

        by_family = alerts(arena["test/features"].flatten(0, 1)).view(game.dim - 3, -1).mean(1)
        torch.testing.assert_close(outcome.by_family[0, 0], by_family)
        assert outcome.false_positives.item() == pytest.approx(alerts(test).mean().item())
        assert alerts(validation).mean() <= MAX_FPR


def test_a_crowd_of_mildly_suspicious_records_cannot_hide_behind_the_most_suspicious(arena):
    """The 300 highest records are one family's. The other 30,000, of another, lie just below them."""
    odds, family = torch.linspace(1, 0, 30_300), (torch.arange(30_300) >= 300).to(torch.uint8)
    game = Emulator([arena | {"validation/benign_odds": odds, "validation/benign_family": family}])
    blue = game.untuned_blue()
    blue[..., 3:5] = torch.tensor([1.0, 0])
    true_rate = (odds > game.thresholds(blue)[0, 0, family.long()]).float().mean()
    assert 0.009 < true_rate <= MAX_FPR and game(game.passive_red(), blue).false_positives == true_rate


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
    """Moving it one way helps in some games and hurts in others.

    A low threshold costs false alarms, so each family is given some benign look-alikes.
    """
    lookalikes = torch.arange(len(arena["validation/benign_family"])) % len(arena["thresholds"])
    game = Emulator([arena | {"validation/benign_family": lookalikes}])
    policies = random_policies(game, 2000)
    for coordinate in range(game.dim):
        payoffs = []
        for value in (0.0, 0.9) if side else (0.3, 0.5):
            moved = policies.clone()
            moved[side, ..., coordinate] = value
            payoffs.append(game(*moved)[side])
        change = payoffs[1] - payoffs[0]
        assert change.min() < -1e-5 and change.max() > 1e-5, coordinate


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
    x, surrogate = torch.rand(400, 4, generator=torch.Generator().manual_seed(0)), Surrogate(0, window=400, trees=10)
    surrogate.add(x, 9 + x[:, :2])
    surrogate.add(x, x[:, :2])
    surrogate.fit()
    mean, spread = surrogate.predict(x, 1)
    assert (mean - x[:, 1]).abs().mean() < 0.1 and (spread > 0).all()


@pytest.mark.parametrize("changes", [{}, {"surrogate": False}, {"rescore": True}])
def test_true_evaluations_are_counted_exactly(game, changes):
    result = brc_ashade_rf(game, Settings(population=12, evaluations=150, **changes))
    last = result.history.groupby("run").last()
    assert (last["blue_spent"] == 150).all() and (last["red_spent"] <= 150).all()
    for surrogate, (_, row) in zip(result.surrogates, last.iterrows(), strict=False):
        assert sum(map(len, surrogate.seen)) == row["blue_spent"] + row["red_spent"]
    assert (last["generation"] > 150 / 12).all() == (not changes)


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
        best_response(game, blue, evaluations=3000, seed=0).red[:, 0]
        >= expected(game, random_policies(game, 500)[0], blue).red.amax(1)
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
    solved, default = (best_response(game, blue, evaluations=3000, seed=1).value for blue in blues)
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
    still = aegislib.evaluate(policy, flows, pad=0, packets=0, delay=0, queries=32)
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
