"""The public actor API, through actor_stories.c and the examples."""

import os
import subprocess

import pytest
from harness import BUILD, wait_until

STORIES = BUILD / "tests/actor_stories"


def start_program(cluster, program, *arguments, plugin=None, **options):
    """The plugin is named by a relative path, and so is uploaded."""
    plugins = [os.path.relpath(BUILD / plugin, cluster.project.folder)] if plugin else []
    return cluster.start(*arguments, *plugins, program=program, **options)


def start_story(cluster, story, **options):
    return start_program(cluster, STORIES, story, plugin="tests/plugins/toy.so", **options)


def live_actors(cluster):
    return [actor["name"] for actor in cluster.json("actors") if actor["state"] == "running"]


@pytest.mark.parametrize("story", ["order", "large", "waiting", "mistakes", "deaths", "seats"])
def test_story(cluster, story):
    nodes = cluster.add_nodes("ab")
    start_story(cluster, story).finish()
    wait_until(lambda: all(len(node.processes()) == 1 for node in nodes), "its actors have ended with it")
    assert cluster.json("jobs") == []


def bump(run, expected):
    run.process.stdin.write(b"\n")
    run.process.stdin.flush()
    wait_until(lambda: run.stdout.endswith(expected) or run.process.poll(), "the actors reply")
    assert run.stdout.endswith(expected), run.stderr


def test_actors_outlive_the_scheduler_and_a_detached_one_its_owner(cluster):
    cluster.add_node("a")
    owner = start_story(cluster, "lingering", stdin=subprocess.PIPE)
    bump(owner, "1 1\n")
    cluster.kill_scheduler()
    bump(owner, "2 2\n")  # so calls go straight to the actor
    cluster.start_scheduler()
    assert live_actors(cluster) == ["owned", "detached"]

    owner.kill_all()
    wait_until(lambda: live_actors(cluster) == ["detached"], "the owned actor has ended")
    bump(start_story(cluster, "lingering", stdin=subprocess.PIPE), "1 3\n")


def test_a_call_fails_with_the_cause_when_the_node_is_lost(cluster):
    node = cluster.add_node("a")
    owner = start_story(cluster, "lingering", stdin=subprocess.PIPE)
    bump(owner, "1 1\n")
    node.kill_all()
    owner.process.communicate(b"\n")
    assert "it was lost with node a" in owner.finish(1).stderr


def test_the_counter_example(cluster):
    cluster.add_node("a")
    assert (
        start_program(cluster, BUILD / "examples/count", plugin="examples/counter.so").finish().stdout
        == "11\n12\n13\n"
    )


def test_the_parameter_server_example(cluster):
    cluster.add_nodes("ab")
    run = start_program(cluster, BUILD / "examples/descend", plugin="examples/parameter_server.so")
    assert run.finish().stdout == "y = 3.00 x -1.00\n"


def test_the_sweep_example(cluster):
    cluster.add_node("a", 4)
    lines = (
        start_program(cluster, BUILD / "examples/sweep", "job.yaml", "1e-6", "0.05", "1e38")
        .finish()
        .stdout.splitlines()
    )
    assert "not finite" in lines[2] and lines[3] == "best: 0.05"
