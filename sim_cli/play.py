"""`remote-sim play`."""

from __future__ import annotations

import contextlib
import statistics
from typing import Any

import click
import imageio
import numpy as np

import sim_cli.quiet_ray  # noqa: F401

# isort: split
from bridge.env import RemoteSimEnv
from bridge.rllib.multi_agent_env import RemoteSimMultiAgentEnv
from bridge.rllib.policy import Policy, load_policy
from bridge.rllib.sampling.loop import DEFAULT_STEP_CAP
from bridge.settings import changed
from sim_cli.options import Count, takes_target
from sim_cli.progress import show_return
from sim_protocol.errors import ConfigError, RemoteSimError, costs_only_the_episode

# What the policy was trained on carries over. How its servers were reached does not.
_KEPT_KEYS = ("init", "reset_options", "max_episode_steps")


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
    env_config: dict[str, Any],
    episodes: int,
    seed: int,
    max_steps: int,
    explore: bool,
    video: str | None,
) -> None:
    """Run the policy in CHECKPOINT, or in a run's folder, on TARGET."""
    if video and not video.lower().endswith((".mp4", ".gif")):
        raise click.BadParameter("it must end in .mp4 or .gif", param_hint="--video")
    policy = load_policy(checkpoint, explore=explore)
    config = changed({key: policy.env_config.get(key) for key in _KEPT_KEYS}, env_config)
    if video:
        config["render_mode"] = "rgb_array"
    click.echo(f"scenario: {config['reset_options'] or 'the default'}")
    with contextlib.ExitStack() as cleanup:
        env = cleanup.enter_context((RemoteSimMultiAgentEnv if policy.spaces.multi_agent else RemoteSimEnv)(config))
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


def _open_video(path: str, fps: float) -> Any:
    timing: dict[str, Any] = (
        {"duration": 1000 / fps} if path.lower().endswith(".gif") else {"fps": fps, "macro_block_size": 2}
    )
    try:
        return imageio.v2.get_writer(path, **timing)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None


def _run_episode(env: Any, policy: Policy, seed: int, max_steps: int, writer: Any) -> tuple[float, int]:
    observation, info = env.reset(seed=seed)
    asks_for_masks = env._blocking.pool.description.has_action_masks and not policy.spaces.multi_agent
    asks_for_masks = asks_for_masks and policy.obeys_masks
    policy.reset()
    gone: set[object] = set()
    total, steps, reward, is_over = 0.0, 0, 0.0, False
    while not is_over and steps < max_steps:
        if writer:
            frame = env.render()
            if getattr(frame, "ndim", 0) != 3:
                raise ConfigError("a video needs render() to return an RGB array when render_mode is 'rgb_array'")
            writer.append_data(frame)
        mask = env.action_masks() if asks_for_masks else None
        outcome = env.step(policy(observation, reward, info=info or {}, action_mask=mask))
        info = outcome[4]
        observation, reward, steps, is_over = outcome[0], outcome[1], steps + 1, policy.spaces.ends_episode(outcome)
        if policy.spaces.multi_agent:
            total += sum(np.asarray(gained).item() for gained in outcome[1].values())
            gone.update(agent for flags in outcome[2:4] for agent in flags if flags[agent])
            observation = {agent: own for agent, own in outcome[0].items() if agent not in gone}
            is_over = is_over or gone.issuperset(policy.spaces.observation)
        else:
            total += np.asarray(reward).item()
    return total, steps
