"""`remote-sim play`."""

from __future__ import annotations

import contextlib
import statistics
from typing import TYPE_CHECKING

import click
import imageio
import numpy as np

from bridge.env import RemoteSimEnv
from bridge.extras import import_with_extra
from bridge.nested import Nested
from bridge.policies.trained import TrainedPolicy
from bridge.rllib.sampling.episodes import DEFAULT_STEP_CAP
from sim_cli.options import Count, takes_target
from sim_cli.policies import open_trained, shared_task
from sim_cli.progress import show_return
from sim_protocol.errors import ConfigError, RemoteSimError, costs_only_the_episode

if TYPE_CHECKING:
    from imageio.core import Format


@click.command()
@click.argument("checkpoint")
@takes_target
@click.option("--episodes", default=5, type=Count())
@click.option("--seed", default=0, type=click.IntRange(0), help="Of the first episode.")
@click.option("--max-steps", default=DEFAULT_STEP_CAP, type=Count(), help="Cut an episode off after so many.")
@click.option("--explore", is_flag=True, help="Sample actions, as in training.")
@click.option("--video", type=click.Path(dir_okay=False), help="Record to this .mp4 or .gif file.")
def play(
    checkpoint: str,
    env_config: dict[str, object],
    episodes: int,
    seed: int,
    max_steps: int,
    explore: bool,
    video: str | None,
) -> None:
    """Run the policy in CHECKPOINT, in a run's folder or in an exported .onnx file, on TARGET."""
    if video and not video.lower().endswith((".mp4", ".gif")):
        raise click.BadParameter("it must end in .mp4 or .gif", param_hint="--video")
    policy = open_trained(checkpoint, explore=explore)
    config = shared_task({checkpoint: policy}, env_config)
    if video:
        config["render_mode"] = "rgb_array"
    click.echo(f"scenario: {config.get('reset_options') or 'the default'}")
    with contextlib.ExitStack() as cleanup:
        env = cleanup.enter_context(_env_class(policy)(config))
        writer = cleanup.enter_context(_open_video(video, env.metadata.get("render_fps", 30))) if video else None
        returns = []
        for episode in range(episodes):
            try:
                total, steps = _run_episode(env, policy, seed + episode, max_steps, writer)
            except RemoteSimError as error:
                if not costs_only_the_episode(error):
                    raise
                click.echo(f"episode {episode + 1}, with the seed {seed + episode}, is lost: {error}", err=True)
            else:
                returns.append(total)
                click.echo(f"episode {episode + 1}: return {show_return(total)} in {steps} steps")
    if returns:
        click.echo(f"mean return {show_return(statistics.fmean(returns))}, deviation {statistics.pstdev(returns):.3g}")
    if len(returns) < episodes:
        raise click.ClickException(f"{episodes - len(returns)} of {episodes} episodes were lost, and are in no mean")


def _env_class(policy: TrainedPolicy) -> type[RemoteSimEnv]:
    if not policy.spaces.multi_agent:
        return RemoteSimEnv
    return import_with_extra("bridge.rllib.multi_agent_env", "rllib").RemoteSimMultiAgentEnv


def _open_video(path: str, fps: float) -> Format.Writer:
    timing: dict[str, Nested] = (
        {"duration": 1000 / fps} if path.lower().endswith(".gif") else {"fps": fps, "macro_block_size": 2}
    )
    try:
        return imageio.v2.get_writer(path, **timing)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None


def _run_episode(
    env: RemoteSimEnv, policy: TrainedPolicy, seed: int, max_steps: int, writer: Format.Writer | None
) -> tuple[float, int]:
    observation, info = env.reset(seed=seed)
    asks_for_masks = env._blocking.pool.description.has_action_masks and not policy.spaces.multi_agent
    asks_for_masks = asks_for_masks and policy.obeys_masks
    policy.reset()
    gone: set[object] = set()
    total = reward = 0.0
    steps = 0
    is_over = False
    while not is_over and steps < max_steps:
        if writer:
            frame = env.render()
            if not isinstance(frame, np.ndarray) or frame.ndim != 3:
                raise ConfigError("a video needs render() to return an RGB array when render_mode is 'rgb_array'")
            writer.append_data(frame)
        mask = env.action_masks() if asks_for_masks else None
        outcome = env.step(policy(observation, reward, info=info or {}, action_mask=mask))
        observation, reward, _, _, info = outcome
        steps += 1
        is_over = policy.spaces.ends_episode(outcome)
        if policy.spaces.multi_agent:
            total += sum(np.asarray(gained).item() for gained in outcome[1].values())
            gone.update(agent for flags in outcome[2:4] for agent in flags if flags[agent])
            observation = {agent: own for agent, own in outcome[0].items() if agent not in gone}
            is_over = is_over or gone.issuperset(policy.spaces.agents)
        else:
            total += np.asarray(reward).item()
    return total, steps
