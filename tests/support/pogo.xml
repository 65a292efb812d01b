<mujoco model="pogo">
  <option timestep="0.005"/>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 0.1"/>
    <body name="torso" pos="0 0 0.36">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <geom name="chest" size="0.1" contype="0" conaffinity="0"/>
      <body name="leg">
        <joint name="hip" axis="0 1 0" damping="0.5" armature="0.05" stiffness="10"/>
        <geom name="foot" pos="0 0 -0.3" size="0.05"/>
        <site name="toe" pos="0.05 0 -0.3"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="hip" joint="hip" gear="4" ctrlrange="-2 2"/>
  </actuator>
  <keyframe>
    <key name="high" qpos="0 0.5 0.3"/>
  </keyframe>
</mujoco>
