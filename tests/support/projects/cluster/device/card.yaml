backend: logged.Card
timer: runner.worker.timers.wall.WallTimer
