"""Collection in other processes. Each worker owns some of the envs and runs the ordinary ``Collector`` on them.

``WorkerVecEnv`` → ``WorkerPool`` → ``LocalProcess`` or ``RayProcess`` ⇢ ``Host`` → ``Worker`` → ``Collector``
"""
