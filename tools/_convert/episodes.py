"""Put the rows in time order and find where each episode ends."""

from dataclasses import dataclass

import numpy as np

from onefile_rl.limits import check_memory
from onefile_rl.messages import UserError

from . import columns, vector
from .columns import ENDS, GROUPS, ONE_FILE, flagged_ends, labelled_ends, pieces
from .continuity import Ruler, same_rows
from .job import Job, Table, blank, flat, missing, select

STEPS: tuple[str, ...] = (
    "observations",
    "actions",
    "rewards",
    "action_masks",
    "action_probabilities",
)
STEPS += ("next_action_masks", "next_observations")
MARKS = {"timeouts", "episode_terminals", "dones", "episode_ids"}  # which show time limits


@dataclass
class Episodes:
    """One after another, with a row for each step."""

    steps: Table  # of STEPS, all but the first three of which may be absent
    terminal: np.ndarray
    last: np.ndarray  # of an episode
    finished: np.ndarray  # the last row of an episode that did not just break off
    limits_known: bool  # False if time limits may hide among the rows

    def lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(self.last), prepend=-1)

    def step_numbers(self) -> np.ndarray:
        return np.concatenate([np.arange(1, length + 1) for length in self.lengths()])


def read_streams(job: Job) -> tuple[str, dict[str, Table]]:
    """The layout, and by name each stretch of rows that one environment produced."""
    streams, layout, size = {}, ONE_FILE, 0
    for layout, name, arrays in pieces(job):
        job.contents = job.contents or [
            f"{key}: {'Python objects' if array is None else f'{array.dtype} {array.shape}'}"
            for key, array in sorted(arrays.items())
        ]
        try:
            table = columns.to_table(arrays, job)
            size += sum(array.nbytes for array in table.values())
            check_memory(columns.COPIES * size, columns.IN_PARTS)
            if table["rewards"].ndim == 2:
                parts = vector.split_axes(table, arrays, job)
            else:
                table = columns.check_lengths(table, job)
                if layout == ONE_FILE:
                    table = vector.filled_part(table, arrays, job)
                parts = vector.split_turns(table, job, look=layout == ONE_FILE)
            for number, part in enumerate(parts):
                stream = vector.without_padding(columns.check_lengths(part, job), job)
                if len(stream["rewards"]):
                    streams[f"{name}, environment {number}" if len(parts) > 1 else name] = stream
        except UserError as error:
            raise UserError(error if layout == ONE_FILE else f"in {name}, {error}") from error
    if not streams:
        raise UserError("it has no steps")
    if layout != ONE_FILE:
        job.changes.append(f"Its layout is {layout}.")
    return layout, streams


def concatenate(streams: dict[str, Table]) -> Table:
    """With further columns: `edge` marks each stream's last row, and `place` is stream and row."""
    first_name, first = next(iter(streams.items()))
    for name, stream in streams.items():
        if odd := sorted(stream.keys() ^ first.keys()):
            raise UserError(f"only one of {first_name} and {name} has '{odd[0]}'")
        for key, array in stream.items():
            if array.shape[1:] != first[key].shape[1:]:
                shapes = f"{first[key].shape[1:]} in {first_name} and {array.shape[1:]} in {name}"
                raise UserError(f"a row of '{key}' has shape {shapes}")
    lengths = [len(stream["rewards"]) for stream in streams.values()]
    place = np.concatenate([np.c_[np.full(n, k), :n] for k, n in enumerate(lengths)])
    table = {key: np.concatenate([each.pop(key) for each in streams.values()]) for key in [*first]}
    return table | {"edge": np.roll(place[:, 1] == 0, -1), "place": place}


def check_finite(table: Table, names: list[str]) -> None:
    for key, array in table.items():
        usable = np.isfinite(flat(array).astype(np.float32, copy=False)).all(1)
        if not usable.all():
            stream, row = table["place"][usable.argmin()]
            raise UserError(f"'{key}' has NaN or infinity in row {row} of {names[stream]}")


def next_rows(obs: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Each row's next observation. A last row has none, and repeats its own."""
    return obs[np.arange(len(obs)) + ~last]


def undo_shift(table: Table, job: Job) -> Table:
    """For recorders that store with an observation the action and reward that led to it. An
    episode's first row has filler for them, which this moves to the last row of the one before."""
    first = np.roll(labelled_ends(table), 1)
    empty = {name: blank(table[name]) for name in ("actions", "rewards")}
    if job.shifted is None and first.sum() > 1 and "next_observations" not in table:
        job.shifted = np.array_equal(empty["actions"] & empty["rewards"], first) or None
    if job.shifted is None and any(missing(table[name])[0] for name in empty):
        late = [name for name in empty if empty[name][0]]
    elif job.shifted:
        late = [*empty]
        if not any(missing(table[name])[0] for name in late):
            if first.all() or (flagged_ends(table) & ~labelled_ends(table)).any():
                raise UserError("--shifted needs a file or group for each episode, or their ids")
            table["rewards"] = np.where(first, np.nan, table["rewards"])
            table["actions"][first] = 0
    else:
        return table
    job.changes.append(f"The {' and '.join(late)} are stored a row late, and are moved back.")
    if "actions" in late:
        job.observations_after = False  # which would move them again
        late += ["place", *table.keys() & {"action_probabilities"}]
    return table | {name: np.roll(table[name], -1, 0) for name in late}


def drop_filler(table: Table, job: Job) -> Table:
    """A last row with NaN for its action or reward is no step, and only holds an observation."""
    obs, ends = table["observations"], labelled_ends(table) | flagged_ends(table)
    if "next_observations" in table:
        unseen = ends & missing(table["next_observations"])
        table["next_observations"][unseen] = obs[unseen]
    filler = missing(table["actions"]) | missing(table["rewards"])
    filler &= blank(table["actions"]) & blank(table["rewards"])
    if ends.sum() > 1:  # NaN within an episode is a fault, which is reported later
        filler &= ends | np.roll(ends, 1)
    before = np.roll(filler, -1)
    if not (filler | before)[ends].all() or filler.all():
        return table
    job.changes.append("Each episode's spare row is dropped, and gives 'next_observations'.")
    for name in table.keys() & {*ENDS, "edge"}:
        table[name] = table[name] | (before & np.roll(table[name], -1))
    return select(table | {"next_observations": np.roll(obs, -1, 0)}, ~filler)


def drop_reset_rows(table: Table, job: Job, is_vector: bool) -> Table:
    edge, ends = table["edge"], table.get("episode_terminals", flagged_ends(table))
    after_end = np.roll(ends & ~edge, 1)
    idle = not (table["rewards"][after_end].any() or ends[after_end].any())
    if job.autoreset is None and idle and vector.has_reset_rows(table, after_end, is_vector):
        job.autoreset = "next-step"
    if job.autoreset != "next-step":
        return table
    if not idle:
        raise UserError("rows after an episode's end have a reward or an end, unlike an autoreset")
    job.changes.append(f"{after_end.sum():,} rows are Gymnasium's autoresets, and are dropped.")
    table.setdefault("next_observations", next_rows(table["observations"], edge))
    return select(table | {"edge": edge | np.roll(edge & after_end, -1)}, ~after_end)


def find_breaks(table: Table, ends: np.ndarray) -> np.ndarray:
    """Rows that are no end, and whose next observation is not the next row's."""
    if "next_observations" not in table:
        return np.zeros_like(ends)
    follows = same_rows(table["next_observations"][:-1], table["observations"][1:])
    breaks = ~np.append(follows, True) & ~ends
    if breaks.sum() > max(2, (~ends).sum() / 2):
        raise UserError(
            f"'next_observations' is not the next row in {breaks.sum():,} of {len(ends):,} rows. "
            "If environments took turns, give their number as --envs. If the rows were shuffled, "
            "or the two arrays were scaled differently, save them again as they happened"
        )
    return breaks


def find_ends(table: Table, job: Job, layout: str, is_vector: bool) -> Episodes:
    edge, none = table["edge"], np.zeros_like(table["edge"])
    timeout = table.get("timeouts", none)
    done = table.get("dones", none)
    terminal = table.get("terminals", done & ~timeout)
    if job.no_terminals or not table.keys() & {"terminals", "dones"}:
        job.changes.append("No step is taken as terminal.")
    elif "dones" in table:
        job.changes.append("'dones' gives the terminals, except where it marks a time limit.")

    one_episode_each = layout != ONE_FILE and not is_vector
    finished = terminal | timeout | done
    if layout == GROUPS and one_episode_each:
        finished = edge | timeout  # robomimic marks every step of success as done, and records on
    labelled = labelled_ends(table)
    if (labelled & ~edge).any() and (labelled != finished)[~edge].any():
        job.changes.append("An episode ends wherever its id changes.")
        finished = labelled | timeout
    finished = table.get("episode_terminals", finished)
    if one_episode_each and not (finished & ~edge).any():
        finished = finished | edge

    breaks = find_breaks(table, finished | edge)
    marked = one_episode_each or bool(table.keys() & MARKS)
    steps = {name: table[name] for name in STEPS if name in table}
    known = marked or "next_observations" in table or bool(job.horizon)
    terminal = none if job.no_terminals else terminal
    episodes = Episodes(steps, terminal, finished | breaks | edge, finished, known)
    if breaks.any() and marked:
        job.doubts.append(f"Unmarked ends: {breaks.sum():,}, the first at row {breaks.argmax():,}.")
    elif breaks.any():  # an episode as long as one that was cut has run its course too
        numbers = episodes.step_numbers()
        episodes.finished |= breaks | (edge & (numbers == numbers[breaks].max()))
    return episodes


def true_endings(episodes: Episodes) -> np.ndarray:
    """The terminals that are no time limit, which a task's reward does not see coming. Their reward
    jumps further than any within an episode, or they go on from an earlier success."""
    terminal, last = episodes.terminal, episodes.last
    jumps = np.abs(np.diff(episodes.steps["rewards"].astype(np.float64), prepend=0))
    usual = jumps[~last & ~np.roll(last, 1)].max(initial=0)
    return terminal & ((jumps > 1.5 * usual) | np.roll(terminal & ~last, 1))


def likely_horizon(episodes: Episodes) -> int | None:
    """The length of the longest episodes, if it is also the commonest and they end in terminals."""
    lengths, last = episodes.lengths(), episodes.last
    longest, terminal = lengths == lengths.max(), episodes.terminal[last]
    counts = np.bincount(lengths[terminal], minlength=lengths.max() + 1)
    if (longest & episodes.finished[last] & ~terminal).any():  # then time limits have no flag
        return None
    # Among episodes of several lengths, a few may succeed just at the limit
    if true_endings(episodes)[last][longest].mean() > (0.5 if counts[:-1].any() else 0):
        return None
    return int(lengths.max()) if counts[-1] >= max(2, counts.max()) else None


def apply_horizon(episodes: Episodes, horizon: int, cut: bool) -> None:
    """An end after that many steps is a time limit. With `cut`, episodes are also ended there."""
    numbers = episodes.step_numbers()
    if not cut and numbers.max() > horizon:
        raise UserError(f"it has an episode of {numbers.max():,} steps, above --horizon {horizon}")
    at_limit = numbers % horizon == 0
    episodes.terminal &= ~at_limit | true_endings(episodes)
    episodes.last |= at_limit
    episodes.finished |= at_limit


def paired_with_earlier(episodes: Episodes, job: Job) -> Episodes:
    """For rows whose observation came after their action, and so before the next row's."""
    obs, kept = episodes.steps["observations"], ~np.roll(episodes.last, 1)
    if not episodes.limits_known and job.horizon is None:
        raise UserError("nothing marks its time limits; add --horizon N, or 0 if there are none")
    if not kept.any():
        raise UserError("--observations-after needs episodes of more than one row")
    job.changes.append("Each action gets the observation before it. An episode's first is dropped.")
    steps = episodes.steps | {"observations": np.roll(obs, 1, 0), "next_observations": obs}
    terminal, last, finished = episodes.terminal[kept], episodes.last[kept], episodes.finished[kept]
    return Episodes(select(steps, kept), terminal, last, finished, limits_known=True)


def forget_resets(episodes: Episodes, job: Job) -> None:
    """After a same-step autoreset, an episode's last next observation is the following one's first.
    That row gets its own observation instead, which stands for an unknown one."""
    obs, reached = episodes.steps["observations"], episodes.steps["next_observations"]
    ends = np.flatnonzero(episodes.last & episodes.finished)
    is_reset = same_rows(reached[ends], obs[(ends + 1) % len(obs)])
    # The following episode may be elsewhere, or unrecorded. But a recorder treats all time limits
    # alike, and a task does not see them coming, so its observations have no cause to jump there.
    is_cut = ~episodes.terminal[ends]
    if len(cut := ends[is_cut]):
        ruler = Ruler(np.concatenate([obs[cut - 1], obs[cut], reached[cut]]))
        before, after = (ruler.typical(np.arange(len(cut)) + k, len(cut)) for k in (0, len(cut)))
        is_reset |= is_reset[is_cut].mean() >= 0.5 or (len(cut) >= 3 and after > 10 * before)
    if len(rows := ends[is_reset & ~same_rows(reached[ends], obs[ends])]):
        reached[rows] = obs[rows]
        cause = f"At {len(rows):,} episodes' ends, the next observation is from after the reset"
        job.changes.append(f"{cause}. The row's own takes its place, and stands for unknown.")


def unscaled(actions: np.ndarray, job: Job) -> np.ndarray:
    low, high = np.array(job.action_low), np.array(job.action_high)
    width = flat(actions).shape[1]
    if {len(low), len(high)} - {1, width} or not (np.isfinite(high - low) & (low <= high)).all():
        raise UserError(f"the action bounds must be finite and in order, with 1 or {width} numbers")
    if np.abs(actions).max() > 1.001:
        raise UserError("its actions go beyond [-1, 1], so are not scaled; leave out the bounds")
    job.changes.append("The actions are scaled from [-1, 1] to the task's bounds.")
    return (low + (flat(actions) + 1) / 2 * (high - low)).reshape(actions.shape)


def read(job: Job) -> Episodes:
    layout, streams = read_streams(job)
    table = concatenate(streams)
    is_vector = (job.envs or 1) > 1 or job.time_axis is not None
    if "episode_starts" in table:
        table.setdefault("dones", np.roll(table["episode_starts"], -1) & ~table["edge"])
        job.changes.append("An episode ends on the row before each of 'episode_starts'.")
    if job.observations_after and np.array_equal(table["observations"], table.get(STEPS[-1], [])):
        del table["next_observations"]  # both names were given to the same outcome
    table = drop_filler(undo_shift(table, job), job)
    check_finite(table, [*streams])
    if is_vector or layout == ONE_FILE or job.autoreset:
        table = drop_reset_rows(table, job, is_vector)
    actions = table["actions"]
    if job.action_low:
        table["actions"] = unscaled(actions, job)
    elif job.time_axis == 0 and {"dones", "timeouts"} <= table.keys() and abs(actions).max() <= 1:
        remedy = "If the task has other bounds, add --action-low and --action-high."
        job.doubts.append(f"Stable-Baselines3's buffers hold actions scaled to [-1, 1]. {remedy}")
    episodes = find_ends(table, job, layout, is_vector)

    told_apart = "timeouts" in table or "episode_terminals" in table
    if job.horizon is None and not told_apart and (likely := likely_horizon(episodes)):
        if "terminals" in table:
            job.doubts.append(f"Many terminals look like a time limit: try --horizon {likely}.")
        else:
            job.horizon = likely
    if job.horizon:
        unmarked = layout == ONE_FILE and not table.keys() & MARKS
        apply_horizon(episodes, job.horizon, cut=unmarked)
        limit = f"An end after {job.horizon:,} steps is a time limit"
        job.changes.append(f"{limit}, unless its reward stands out. If not, add --horizon 0.")
    if job.observations_after:
        episodes = paired_with_earlier(episodes, job)
    if "next_observations" in episodes.steps:
        forget_resets(episodes, job)
    return episodes
