"""nbval compares every stored output but stderr, where a first run may report building its font cache."""


def pytest_collectstart(collector) -> None:  # noqa: ANN001
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr",)
