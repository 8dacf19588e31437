"""Holds requests at a step, so that a test need not guess how long they take."""

import threading

from warmkiln_service.serving.generation.run import Run


class StepGate:
    """While it is closed, a request whose prompt has `held` waits after the step `at`."""

    def __init__(self, monkeypatch):
        self.open = threading.Event()
        self.at = 1
        self.waiting = []
        self.steps = []  # each as its request's prompt and its number
        self.fault = None  # raised after a step of a request whose prompt has `faulty`
        pictures = Run.pictures

        def gated(run, runners, on_step, on_clip):
            def step(at):
                on_step(at)
                self._pass(run, at.step)

            return pictures(run, runners, step, on_clip)

        monkeypatch.setattr(Run, "pictures", gated)

    def _pass(self, run, step):
        prompt = run.job.prompt
        self.steps.append((prompt, step))
        if "faulty" in prompt and self.fault:
            raise self.fault
        if "held" in prompt and step == self.at:
            self.waiting.append(prompt)
            while not (self.open.wait(0.01) or run.state.cancelled.is_set()):
                pass
            self.waiting.remove(prompt)
