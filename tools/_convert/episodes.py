"""Put the rows in time order and find where each episode ends."""

from dataclasses import dataclass

import numpy as np

from _convert import columns, sources, vector
from _convert.continuity import flat, same_rows
from _convert.job import DataError, Job, Table


@dataclass
class Episodes:
    """One after another, with a row for each step."""

    steps: Table  # observations, actions, rewards and perhaps next_observations
    terminal: np.ndarray
    last: np.ndarray  # of an episode
    finished: np.ndarray  # the last row of an episode that did not just break off
    limits_known: bool  # False if time limits may hide among the rows

    def lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(self.last), prepend=-1)

    def step_numbers(self) -> np.ndarray:
        """From 1 in each episode."""
        lengths = self.lengths()
        return np.arange(1, len(self.last) + 1) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def select(table: Table, rows: np.ndarray) -> Table:
    return {name: array[rows] for name, array in table.items()}


def read_streams(job: Job) -> tuple[str, dict[str, Table]]:
    """The layout, and by name each stretch of rows that one environment produced."""
    streams, layout = {}, sources.ONE_FILE
    for layout, name, arrays in sources.pieces(job):
        job.contents = job.contents or columns.list_contents(arrays)
        try:
            table = columns.to_table(arrays, job)
            if table["rewards"].ndim == 2:
                parts = vector.split_axes(table, arrays, job)
            else:
                table = columns.check_lengths(table, job)
                if layout == sources.ONE_FILE:
                    table = vector.filled_part(table, arrays, job)
                parts = vector.split_turns(table, job, look=layout == sources.ONE_FILE)
            for number, part in enumerate(parts):
                stream = vector.without_padding(columns.check_lengths(part, job), job)
                label = f"{name}, environment {number}" if len(parts) > 1 else name
                if len(stream["rewards"]):
                    streams[label] = stream
        except DataError as error:
            if layout == sources.ONE_FILE:
                raise
            raise DataError(f"in {name}, {error}") from error
    if not streams:
        raise DataError("it has no steps")
    if layout != sources.ONE_FILE:
        job.change(f"It is {layout}." if layout == sources.FOLDER else f"It has {layout}.")
    return layout, streams


def concatenate(streams: dict[str, Table]) -> Table:
    """With a further column, `edge`, which marks the last row of each stream."""
    first_name, first = next(iter(streams.items()))
    for name, stream in streams.items():
        if odd := sorted(stream.keys() ^ first.keys()):
            raise DataError(f"only one of {first_name} and {name} has '{odd[0]}'")
        for key, array in stream.items():
            if array.shape[1:] != first[key].shape[1:]:
                shapes = f"{first[key].shape[1:]} in {first_name} and {array.shape[1:]} in {name}"
                raise DataError(f"a row of '{key}' has shape {shapes}")
            usable = np.isfinite(flat(array).astype(np.float32, copy=False)).all(1)
            if not usable.all():
                raise DataError(f"'{key}' has NaN or infinity in row {usable.argmin()} of {name}; repair it")
    table = dict(first)
    if len(streams) > 1:
        table = {key: np.concatenate([stream[key] for stream in streams.values()]) for key in first}
    table["edge"] = np.zeros(len(table["rewards"]), bool)
    table["edge"][np.cumsum([len(stream["rewards"]) for stream in streams.values()]) - 1] = True
    return table


def next_rows(obs: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Each row's next observation. A last row has none, and repeats its own."""
    return obs[np.arange(len(obs)) + ~last]


def undo_shift(table: Table, job: Job) -> Table:
    """Some recorders store with each observation the action and reward that led to it, and zeros with the first."""
    first = np.roll(table["edge"], 1)
    if job.shifted is None:
        blank = ~flat(table["actions"]).any(1) & (table["rewards"] == 0)
        if first.sum() > 1 and "next_observations" not in table and np.array_equal(blank, first):
            job.shifted = True
    if not job.shifted:
        return table
    if first.all() or (vector.flagged_ends(table) & ~table["edge"]).any():
        raise DataError("--shifted needs a file or group for each episode; add --no-shifted to read it as it stands")
    job.change("Each action and reward is stored with the observation that it led to, and is moved back a row.")
    obs = table["observations"]
    return select(table, ~first) | {"observations": obs[~table["edge"]], "next_observations": obs[~first]}


def drop_reset_rows(table: Table, job: Job, is_vector: bool) -> Table:
    ends = table.get("episode_terminals", vector.flagged_ends(table))
    after_end = np.roll(ends & ~table["edge"], 1)
    if job.autoreset is None and vector.has_reset_rows(table, after_end, is_vector):
        job.autoreset = "next-step"
    if job.autoreset != "next-step":
        return table
    if (table["rewards"][after_end] != 0).any() or ends[after_end].any():
        raise DataError("some rows after an episode's end have a reward or an end, which --autoreset next-step lacks")
    job.change(f"The {after_end.sum():,} rows after an episode's end are Gymnasium's autoresets, and are dropped.")
    if "next_observations" not in table:
        table = table | {"next_observations": next_rows(table["observations"], table["edge"])}
    edge = table["edge"] | np.roll(table["edge"] & after_end, -1)
    return select(table | {"edge": edge}, ~after_end)


def find_breaks(table: Table, ends: np.ndarray) -> np.ndarray:
    """Rows that are no end, and whose next observation is not the next row's."""
    breaks = np.zeros(len(ends), bool)
    if "next_observations" not in table:
        return breaks
    breaks[:-1] = ~same_rows(table["next_observations"][:-1], table["observations"][1:])
    breaks &= ~ends
    if breaks.sum() > max(2, (~ends).sum() / 2):
        raise DataError(
            f"'next_observations' is not the next row in {breaks.sum():,} of {len(ends):,} rows. If several "
            "environments took turns, give their number as --envs. If the rows were shuffled, or the two arrays "
            "were scaled differently, save them again as they happened"
        )
    return breaks


def find_ends(table: Table, job: Job, layout: str, is_vector: bool) -> Episodes:
    edge, none = table["edge"], np.zeros(len(table["edge"]), bool)
    timeout = table.get("timeouts", none)
    done = table.get("dones", none)
    terminal = table.get("terminals", done & ~timeout)
    if "dones" in table:
        job.change("'dones' gives the terminals, except where it marks a time limit.")
    elif "terminals" not in table:
        job.change("It has no 'terminals', so no step is taken as terminal.")

    a_stream_is_an_episode = layout != sources.ONE_FILE and not is_vector
    if "episode_terminals" in table:
        finished = table["episode_terminals"].copy()
    elif layout == sources.GROUPS and a_stream_is_an_episode:
        finished = edge | timeout  # robomimic marks every step of success as done, and records on
    else:
        finished = terminal | timeout | done
    if a_stream_is_an_episode and not (finished & ~edge).any():
        finished |= edge

    breaks = find_breaks(table, finished | edge)
    marks_limits = not table.keys().isdisjoint(("timeouts", "episode_terminals", "dones")) or a_stream_is_an_episode
    if not marks_limits:
        finished |= breaks
    elif breaks.any():
        job.warn(
            f"Episodes that break off with no end marked: {breaks.sum():,}, the first at step {breaks.argmax():,}."
        )
    steps = {name: table[name] for name in table if name not in (*columns.FLAGS, "edge")}
    known = marks_limits or "next_observations" in table or bool(job.horizon)
    episodes = Episodes(steps, terminal & (not job.no_terminals), finished | breaks | edge, finished, known)
    if job.no_terminals:
        job.change("No step is taken as terminal.")
    if not marks_limits and breaks.any():  # an episode as long as one that was cut has run its course too
        finished |= edge & (episodes.step_numbers() == episodes.step_numbers()[breaks].max())
    return episodes


def likely_horizon(episodes: Episodes) -> int | None:
    """The length of the longest episodes, if it is also the commonest and they end in terminals."""
    lengths = episodes.lengths()[episodes.terminal[episodes.last]]
    longest = int(episodes.lengths().max())
    counts = np.bincount(lengths, minlength=longest + 1)
    return longest if counts[longest] >= max(2, counts.max()) else None


def apply_horizon(episodes: Episodes, horizon: int, job: Job, cut: bool) -> None:
    """An end after that many steps is a time limit. With `cut`, nothing else marks those, so episodes end there."""
    numbers = episodes.step_numbers()
    if not cut and numbers.max() > horizon:
        raise DataError(f"it has an episode of {numbers.max():,} steps, which is more than --horizon {horizon}")
    at_limit = numbers % horizon == 0
    episodes.terminal &= ~at_limit
    episodes.last |= at_limit
    episodes.finished |= at_limit
    job.change(f"An episode's end after {horizon:,} steps is taken as a time limit, and not as a terminal.")


def unscale_actions(episodes: Episodes, job: Job) -> None:
    actions = episodes.steps["actions"]
    low, high = np.array(job.action_low), np.array(job.action_high)
    width = flat(actions).shape[1]
    if not {len(low), len(high)} <= {1, width} or not (np.isfinite(high - low) & (low <= high)).all():
        raise DataError(f"--action-low and --action-high must be finite and in order, with 1 or {width} numbers each")
    if np.abs(actions).max() > 1.001:
        raise DataError("its actions go beyond [-1, 1], so they are not scaled; leave out the action bounds")
    episodes.steps["actions"] = (low + (flat(actions) + 1) / 2 * (high - low)).reshape(actions.shape)
    job.change("The actions are scaled from [-1, 1] to the task's bounds.")


def read(job: Job) -> Episodes:
    layout, streams = read_streams(job)
    table = concatenate(streams)
    del streams
    is_vector = (job.envs or 1) > 1 or job.time_axis is not None
    if "episode_starts" in table:
        ends = np.roll(table.pop("episode_starts"), -1) & ~table["edge"]
        table["dones"] = table.get("dones", ends)
        job.change("An episode ends on the row before each of 'episode_starts'.")
    table = undo_shift(table, job)
    if is_vector or layout == sources.ONE_FILE or job.autoreset:
        table = drop_reset_rows(table, job, is_vector)
    episodes = find_ends(table, job, layout, is_vector)

    limits_told_apart = "timeouts" in table or "episode_terminals" in table
    horizon = None if limits_told_apart else likely_horizon(episodes)
    if horizon and job.horizon is None and "terminals" in table:
        job.warn(
            f"Many terminals come after exactly {horizon} steps. If that is a time limit, add --horizon {horizon}."
        )
    elif job.horizon is None:
        job.horizon = horizon
    if job.horizon:
        cut = layout == sources.ONE_FILE and not limits_told_apart and "dones" not in table
        apply_horizon(episodes, job.horizon, job, cut)

    if job.action_low:
        unscale_actions(episodes, job)
    elif job.time_axis == 0 and {"dones", "timeouts"} <= table.keys() and np.abs(table["actions"]).max() <= 1:
        job.warn(
            "Stable-Baselines3's replay buffers hold actions scaled to [-1, 1]. "
            "If the task has other bounds, add --action-low and --action-high."
        )
    return episodes
